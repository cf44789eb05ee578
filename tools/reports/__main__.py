"""Write the reports in reports/, and the figures that the docs quote from them.

Run it from the repository's root: `python -m tools.reports [NAME ...]`.
"""

import sys

from tools.reports import accuracy, calibration, examples, fabric, pangu, placement

WRITERS = {
    "accuracy": accuracy.write,
    "calibration": calibration.write,
    "pangu-ultra-moe": pangu.write,
    "expert-placement": placement.write,
    "fabric": fabric.write,
    "examples": examples.write,
}

names = sys.argv[1:] or list(WRITERS)
if unknown := set(names) - set(WRITERS):
    sys.exit(f"error: no report is called {', '.join(sorted(unknown))}; use {', '.join(WRITERS)}")
for name in names:
    print(f"Writing {name}", file=sys.stderr)
    WRITERS[name]()
