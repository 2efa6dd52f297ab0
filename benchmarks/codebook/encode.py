"""Compares exact encoding with Faiss: python encode.py PHOTOS DIRECTORY

The two codebooks are fitted into DIRECTORY, unless they already exist. If there is a GPU, it is also timed.
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import faiss
import torch
from torch import Tensor

from common import (
    DEVICE,
    FIT_COMMAND,
    extract_patches,
    format_quality,
    link_files,
    print_row,
    render_text_pages,
    split_photographs,
    time_call,
    time_command,
)
from tokenization_pixel import PixelCodebook
from tokenization_pixel.search.exact import CodeSearch

Encode = Callable[[Tensor], Tensor]

FIRST_CALL_SCRIPT = """
import sys, time
from tokenization_pixel import PixelCodebook
codebook = PixelCodebook.from_pretrained(sys.argv[1]).to(sys.argv[3])
for _ in range(2):
    start_time = time.perf_counter()
    codebook.encode(sys.argv[2]).cpu()
    print(f"{time.perf_counter() - start_time:.3f}")
"""


def measure_encoder(encode: Encode, patches: Tensor, codes: Tensor) -> tuple[float, float]:
    """Return the best patches per second of three runs, and the recall. A slow encoder gets a strided sample."""
    probe = patches[:: len(patches) // 256]
    step = max(1, round(time_call(encode, probe)[1] / len(probe) * len(patches) / 4))
    sample = patches[::step].contiguous()
    actual_codes, seconds = min((time_call(encode, sample) for _ in range(3)), key=lambda result: result[1])
    return len(sample) / seconds, float((actual_codes.cpu() == codes[::step]).double().mean())


def make_faiss_encoder(index: faiss.Index) -> Encode:
    return lambda patches: torch.from_numpy(index.search(patches.flatten(1).float().numpy(), 1)[1][:, 0])


def benchmark_approximate_indexes(vectors: Tensor, patches: Tensor, codes: Tensor) -> list[tuple[str, float, float]]:
    """Return Faiss's fastest setting at 99% and at 99.9% recall, tuned on these same patches."""
    results, list_count = [], 256 if len(vectors) < 10**5 else 2048
    for components in (64, 128):
        name = f"PCA{components},IVF{list_count},Flat,RFlat"
        index = faiss.index_factory(3072, name)
        index.train(vectors[:: max(1, len(vectors) // 80_000)].contiguous().numpy())
        index.add(vectors.numpy())
        for probes, factor in ((8, 4), (16, 2), (16, 4), (32, 4), (32, 8), (64, 4), (64, 16)):
            faiss.ParameterSpace().set_index_parameters(index, f"nprobe={probes},k_factor_rf={factor}")
            rate, recall = measure_encoder(make_faiss_encoder(index), patches[::2], codes[::2])
            results.append((f"Faiss {name}, nprobe {probes}, k_factor {factor}", rate, recall))
    groups = ([result for result in results if result[2] >= recall] for recall in (0.99, 0.999))
    return [max(group, key=lambda result: result[1]) for group in groups if group]


def make_float16_encoder(codewords: Tensor) -> Encode:
    table = (codewords.flatten(1).cuda().half() - 128) / 1024
    half_squared_norms = table.float().square().sum(1).div(2).half()
    return lambda patches: torch.cat(
        [
            torch.addmm(-half_squared_norms, (part.half() - 128) / 1024, table.T).argmax(1)
            for part in patches.flatten(1).split(4096)
        ]
    )


def compare_encoders(codebook: PixelCodebook, inputs: dict[str, Tensor]) -> None:
    size, vectors = f"{len(codebook.codewords):,}", codebook.codewords.flatten(1).float()
    flat_index, torch_search = faiss.IndexFlatL2(3072), CodeSearch(codebook.codewords.flatten(1))
    flat_index.add(vectors.numpy())
    for name, patches in inputs.items():
        codes = codebook.encode_patches(patches)
        methods = {"Faiss flat": make_faiss_encoder(flat_index), "Ours": codebook.encode_patches}
        methods["Ours, without the package"] = lambda batch: torch_search.find_nearest(batch.flatten(1))
        results = [(method, *measure_encoder(encode, patches, codes)) for method, encode in methods.items()]
        if name == "Photographs":
            results += benchmark_approximate_indexes(vectors, patches, codes)
        if DEVICE == "cuda":
            on_gpu = PixelCodebook.from_codewords(codebook.codewords).cuda()
            methods = {"cuBLAS float16, GPU": make_float16_encoder(codebook.codewords), "Ours, GPU": on_gpu}
            results += [(method, *measure_encoder(encode, patches.cuda(), codes)) for method, encode in methods.items()]
        for method, rate, recall in results:
            print_row(size, name, method, f"{rate:,.0f}", f"{rate / results[0][1]:.1f}x", f"{recall:.2%}")


if __name__ == "__main__":
    fit_images, held_out = split_photographs()
    inputs = {
        "Photographs": extract_patches(held_out),
        "Pages of text": extract_patches(render_text_pages(8, 1, max_lines=30)),
    }
    inputs["Noise"] = torch.randint(256, (1024, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
    for size in (16_384, 200_000):
        directory = Path(sys.argv[2], str(size))
        if not (directory / "config.json").exists():
            with TemporaryDirectory() as temporary_directory:
                photos = link_files(fit_images, Path(temporary_directory, "photos"))
                seconds = time_command(*FIT_COMMAND, photos, "--size", size, "--out", directory)
            print(f"Fitted {size:,} codewords in {seconds:.0f} s")
        codebook = PixelCodebook.from_pretrained(directory)
        print("PSNR, worst percentile and codes used:", format_quality(codebook, inputs["Photographs"]))
        calls = subprocess.check_output(
            [sys.executable, "-c", FIRST_CALL_SCRIPT, directory, held_out[-1], DEVICE], text=True
        )
        print("One image in a new process, first and second call:", " and ".join(calls.split()), "s")
        print_row("K", "Input", "Method", "Patches per second", "Speedup", "Recall")
        compare_encoders(codebook, inputs)
