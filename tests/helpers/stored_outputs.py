"""Computes a stored artifact's outputs on fixed inputs. As a script, writes the archive of a new format version:

python tests/helpers/stored_outputs.py tests/stored/NAME.zip [DIRECTORY ...]
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import tiny
from pixelvl import building
from pixelvl.loading import load_codebook, load_model, load_processor
from pixelvl.training import train

PIXELS = np.random.RandomState(0).randint(0, 256, (4, 6, 3), np.uint8).repeat(16, 0).repeat(16, 1)


@torch.no_grad()
def compute_outputs(name):
    """Return the outputs of the artifact in the directory `name`."""
    image = Image.fromarray(PIXELS)
    if name == "codebook":
        codebook = load_codebook(name)
        return {"codes": codebook.encode(image).flatten().tolist(), "frequencies": codebook.frequencies.tolist()}
    model, processor = load_model(name), load_processor(name)
    videos = [[image, image.rotate(180)]] * hasattr(processor, "video_processor")
    inputs = tiny.encode_conversations(processor, [tiny.create_conversation(images=[image], videos=videos)])
    result = model(**inputs, output_hidden_states=True)
    return {
        "input_ids": inputs["input_ids"][0].tolist(),
        "logits": result.logits[0, -1].tolist(),
        "pixel_logits": model.pixel_head(result.hidden_states[-1][0, -1]).tolist(),
    }


def write_archive(archive, names):
    """Write a zip archive of the artifacts in `names`, or of all of them if it is empty."""
    with tempfile.TemporaryDirectory() as sources, tempfile.TemporaryDirectory() as directory, chdir(directory):
        sources = Path(sources)
        rows, llm = tiny.write_rows(sources / "rows.jsonl", tiny.create_colour_rows(8)), tiny.save_llm(sources / "llm")
        vit, vlm = tiny.save_tower(sources / "vit", "siglip"), tiny.save_vlm(sources / "vlm")
        options = {"data": rows, "max_steps": 3, "learning_rate": 0.01, "save_strategy": "no"}
        building.make_codebook(sources, 8, "codebook")
        building.make_uvu("uvu", vision=tiny.save_tower(sources / "tower"), llm=llm, codebook="codebook")
        train("lora", model="uvu", output_dir="adapter", pixel_supervision=True, **options)
        building.make_haplovl("haplovl", vision=vit, llm=llm, codebook="codebook", max_tiles=4)
        building.make_haplovl(sources / "warm", from_vlm=vlm, codebook="codebook")
        train("sft", model=sources / "warm", output_dir="warm", pixel_supervision=True, **options)  # non-zero gates
        # The quickstart's artifacts.
        building.make_uvu(sources / "imported", from_vlm=vlm, codebook="codebook")
        train("uvu-pretrain", model=sources / "imported", output_dir="imported", **options)
        train("lora", model="imported", output_dir="imported-adapter", **options)

        for pattern in ("training_args.bin", "README.md", "teacher.json", "losses.png"):  # unused, or with local paths
            for file in Path().glob(f"*/{pattern}"):
                file.unlink()
        for file in Path().glob("*/adapter_config.json"):
            config = json.loads(file.read_text())
            base = Path(config["base_model_name_or_path"]).name
            file.write_text(json.dumps(config | {"base_model_name_or_path": base}))
        for path in Path().iterdir():
            if names and path.name not in names:
                shutil.rmtree(path)
        expected = {path.name: compute_outputs(path.name) for path in sorted(Path().iterdir())}
        Path("expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).absolute(), sys.argv[2:])
