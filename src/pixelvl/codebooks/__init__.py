"""The implementations of the `pixelvl codebook` commands."""
