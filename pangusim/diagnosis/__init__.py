"""Setting a profile of a real run beside its estimate, and explaining the difference."""
