"""Writes the reports in `reports/`, and the figures that the docs quote from them."""
