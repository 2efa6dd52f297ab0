"""Times each feature and its baseline, on a small input and on ten times that: make bench [ONLY="media push"]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from inference_benchmarks import benchmark_evaluation, benchmark_generation, benchmark_media, benchmark_startup
from inputs import SMOLVLM, write_crops
from pixelvl.building import make_codebook, make_haplovl, make_uvu
from training_benchmarks import CODEBOOK_SIZE, benchmark_codebook, benchmark_init, benchmark_push, benchmark_training

BENCHMARKS = {
    "start": benchmark_startup,
    "media": benchmark_media,
    "generate": benchmark_generation,
    "evaluate": benchmark_evaluation,
    "codebook": benchmark_codebook,
    "init": benchmark_init,
    "train": benchmark_training,
    "push": benchmark_push,
}


def create_models(work_directory: Path) -> None:
    """Create the codebook and the models that the benchmarks load from `work_directory`."""
    codebook = work_directory / "codebook"
    make_codebook(write_crops(work_directory, 24), CODEBOOK_SIZE, codebook)
    make_uvu(work_directory / "uvu", from_vlm=SMOLVLM, do_image_splitting=False, codebook=codebook)
    make_uvu(work_directory / "uvu-bf16", from_vlm=SMOLVLM, do_image_splitting=False, dtype=torch.bfloat16)
    make_haplovl(work_directory / "warm", from_vlm=SMOLVLM, do_image_splitting=False)
    make_haplovl(
        work_directory / "start", vision="google/siglip-base-patch16-224", llm="HuggingFaceTB/SmolLM2-135M-Instruct"
    )


if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown_names := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"Unknown benchmark {unknown_names[0]!r}. Choose from: {', '.join(BENCHMARKS)}.")
    with TemporaryDirectory() as temporary_directory:
        create_models(Path(temporary_directory))
        print("| Feature | Inputs | Small | Large | Baseline | Speedup |\n|---|---|---|---|---|---|")
        for name in names:
            BENCHMARKS[name](Path(temporary_directory))
