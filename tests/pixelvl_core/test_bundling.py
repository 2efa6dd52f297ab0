import json
import re

import pytest
import torch

import tiny
from isolated_environment import run_script
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_codebook, load_for_inference

ISOLATED_SCRIPT = """
import importlib.util, json, sys
import torch
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, pipeline

assert not any(map(importlib.util.find_spec, ["pixelvl", "pixelvl_core", "modeling_uvu", "numba", "datasets", "trl"]))
trusted, results = {"trust_remote_code": True}, []
chat = [{"role": "user", "content": [{"type": "image", "image": "a.png"}, {"type": "text", "text": "hello"}]}]
for index, directory in enumerate(sys.argv[2:]):
    resaved_directory = f"again-{index}"
    for auto in (AutoProcessor, AutoModelForImageTextToText):
        auto.from_pretrained(directory, **trusted).save_pretrained(resaved_directory)
    processor = AutoProcessor.from_pretrained(resaved_directory, **trusted)
    model = AutoModelForImageTextToText.from_pretrained(resaved_directory, **trusted)
    inputs = processor(images="a.png", text="<image>hello", return_tensors="pt")
    pipe = pipeline("image-text-to-text", resaved_directory, device="cpu", **trusted)
    pipeline_outputs = pipe(text=chat, max_new_tokens=5, return_full_text=False)
    results.append([model(**inputs).logits[0, -1].tolist(), pipeline_outputs[0]["generated_text"].strip()])
assert AutoModel.from_pretrained("again-0", **trusted).config.model_type == "uvu"
AutoModel.from_pretrained(sys.argv[1], **trusted).save_pretrained("codebook")
print(json.dumps([results, AutoModel.from_pretrained("codebook", **trusted).encode("a.png").tolist()]))
"""


@pytest.mark.slow
def test_checkpoints_load_and_resave_without_package(
    tmp_path, isolated_python, uvu_dir, haplo_dir, warm_dir, tuned_dirs, codebook_dir
):
    directories = [uvu_dir, haplo_dir, warm_dir, tuned_dirs[1], *(run / "checkpoint-2" for run in tuned_dirs)]
    tiny.create_image().save(tmp_path / "a.png")
    stdout = run_script(isolated_python, ISOLATED_SCRIPT, codebook_dir, *directories, cwd=tmp_path, HF_HUB_OFFLINE="1")
    results, codes = json.loads(stdout)
    assert codes == load_codebook(codebook_dir).encode(tiny.create_image()).tolist()
    for directory, (logits, answer) in zip(directories, results, strict=True):
        model, processor = load_for_inference(directory, device="cpu")
        with torch.no_grad():
            expected = model(**processor(images=tiny.create_image(), text="<image>hello", return_tensors="pt")).logits[
                0, -1
            ]
        assert logits == pytest.approx(expected.tolist(), abs=1e-4), directory
        assert answer == Chat(model, processor, max_new_tokens=5).ask("hello", [tiny.create_image()]), directory


@pytest.mark.parametrize("fixture_name", ["uvu_dir", "haplo_dir", "codebook_dir"])
def test_bundled_code_has_few_files_unique_names_and_no_torch_patches(request, fixture_name):
    files = list(request.getfixturevalue(fixture_name).glob("*.py"))
    assert 0 < len(files) <= 19
    for file in files:
        code = file.read_text(encoding="utf-8")
        assert not re.search(r"__torch_function__|__class__ =|torch\._C\b", code), file.name
        # The modules of a subpackage share this file's namespace.
        names = [
            "".join(groups)
            for groups in re.findall(r"^(?:def|class) (\w+)|^(\w+)(?:: [^=\n]+)? = ", code, re.MULTILINE)
        ]
        assert len(names) == len(set(names)), file.name
