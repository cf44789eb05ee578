"""Showing control characters as text, so that a file cannot steer a terminal or reorder a page."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    r"""`text` with each control character but tabs and newlines spelt out, such as `\x1b`."""
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text)
