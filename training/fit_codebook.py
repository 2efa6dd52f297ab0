"""Fit a pixel codebook: python training/fit_codebook.py PHOTOS K OUT"""

import sys

from pixelvl.building import make_codebook

if __name__ == "__main__":
    image_directory, size, output_directory = sys.argv[1:]
    codebook = make_codebook(image_directory, int(size), output_directory, rounds=3)
    print(f"{int(codebook.counts.count_nonzero())} of {size} codes occur in a new sample of patches.")
