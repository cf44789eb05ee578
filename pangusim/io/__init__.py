"""Reading and writing files: text, YAML and JSON documents, CSV tables, and numbers with units."""
