"""One training step: block costs, laid out on stages, timed along a schedule."""
