"""Expert loads, their placement on devices, and the imbalance that remains."""
