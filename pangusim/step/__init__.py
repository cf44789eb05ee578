"""One training step: block costs, laid out on stages, timed along a schedule."""

COST_MODEL_VERSION = 1
"""Raise it when a change to the code moves estimates, so that stored searches are not mixed with new ones."""
