"""Kernels for AMD CPUs, on which torch's built-in kernels reach a fraction of the peak throughput."""
