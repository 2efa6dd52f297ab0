"""The baseline for `codebook report`, which computes PSNR and SSIM: python stock_report.py CODEBOOK IMAGES"""

import sys
from pathlib import Path

import faiss
import numpy as np
from PIL import Image
from safetensors.numpy import load_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from super_kmeans import extract_grid_patches

if __name__ == "__main__":
    codewords = load_file(Path(sys.argv[1], "model.safetensors"))["codewords"]
    index = faiss.IndexFlatL2(3072)
    index.add(codewords.reshape(-1, 3072))
    for path in Path(sys.argv[2]).iterdir():
        image = Image.open(path)
        pixels = np.asarray(image)
        codes = index.search(extract_grid_patches(image), 1)[1].reshape(image.height // 32, -1)
        decoded = codewords[codes].swapaxes(1, 2).reshape(pixels.shape)
        print(peak_signal_noise_ratio(pixels, decoded), structural_similarity(pixels, decoded, channel_axis=2))
