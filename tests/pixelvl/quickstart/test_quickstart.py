import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pixelvl.cli.main import main
from pixelvl.quickstart.job import QuickstartConfig, run_quickstart
from pixelvl.quickstart.mark_task import QUADRANTS, add_mark, parse_quadrant
from pixelvl.quickstart.summary import format_summary
from pixelvl.utils.photographs import HELD_OUT_PHOTOGRAPHS, TRAINING_PHOTOGRAPHS


@pytest.mark.parametrize("quadrant", QUADRANTS)
def test_add_mark_stays_inside_quadrant(quadrant):
    rng = np.random.default_rng(0)
    for _ in range(20):
        ys, xs = np.asarray(add_mark(Image.new("RGB", (200, 200)), quadrant, rng)).any(-1).nonzero()
        assert {*(ys >= 100)} == {"bottom" in quadrant} and {*(xs >= 100)} == {"right" in quadrant}


@pytest.mark.parametrize(
    ("answer", "quadrant"),
    [
        ("Top left.", "top left"),
        ("In the lower-right corner", "bottom right"),
        ("Top.", None),
        ("top left or right", None),
    ],
)
def test_parse_quadrant_accepts_any_wording(answer, quadrant):
    assert parse_quadrant(answer) == quadrant


def test_held_out_photographs_are_disjoint_from_training():
    assert not {photo.name for photo in HELD_OUT_PHOTOGRAPHS} & {photo.name for photo in TRAINING_PHOTOGRAPHS}


@pytest.mark.slow
def test_quickstart_readme_example_and_printed_commands_run(tmp_path, monkeypatch, capsys, vlm_dir):
    readme = (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    out = Path("runs/quickstart")
    results = run_quickstart(out, QuickstartConfig(str(vlm_dir), 8, crop_count=4, train_row_count=4, test_row_count=4))
    assert json.loads((out / "results.json").read_text()) == results
    correct = [parse_quadrant(sample["after"]) == parse_quadrant(sample["reference"]) for sample in results["samples"]]
    assert results["accuracy_after"] == sum(correct) / 4
    assert (out / "reconstruction.png").exists()

    example = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], example)
    assert example["output"].shape[1] > example["inputs"]["input_ids"].shape[1]

    substitutions = {
        "my_photos": out / "data/photographs",
        "my_photo.jpg": out / "data/marks/000.jpg",
        "my_task.jsonl": out / "data/marks.jsonl",
        QuickstartConfig.vlm: vlm_dir,
    }
    for line in format_summary(results, str(out)).splitlines()[-5:-1]:
        program, *arguments = shlex.split(line)
        assert shutil.which(program)
        assert main([str(substitutions.get(argument, argument)) for argument in arguments]) == 0
