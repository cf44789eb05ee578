"""The model against measurements: validation, the fit of the shipped constants, and calibration."""
