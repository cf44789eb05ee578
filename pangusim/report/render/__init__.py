"""How a report is drawn and written: as HTML, as Markdown, as images and as CSV."""
