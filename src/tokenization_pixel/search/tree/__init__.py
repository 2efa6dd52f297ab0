"""A faster CPU search that uses Numba. This subpackage is not bundled into checkpoints."""
