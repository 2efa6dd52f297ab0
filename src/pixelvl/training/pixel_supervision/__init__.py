"""Pixel supervision: the run's codebook, its targets, head calibration, the anchor loss and diagnostics."""
