"""Fits the constants of the shipped profiles. It is for maintainers, and is not part of the wheel."""
