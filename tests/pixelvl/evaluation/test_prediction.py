import csv
import json

import pyarrow.parquet as pq
import pytest

import tiny
from pixelvl.cli.main import main
from pixelvl.evaluation.prediction import predict
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference
from pixelvl_core.errors import InputError
from scripted_answers import interrupt_after

GENERATION_OPTIONS = {"max_new_tokens": 3}


def read_table(file):
    if file.suffix == ".csv":
        return list(csv.DictReader(file.open(encoding="utf-8-sig", newline="")))
    return (
        pq.read_table(file).to_pylist()
        if file.suffix == ".parquet"
        else [*map(json.loads, file.read_bytes().splitlines())]
    )


def ask_chat(model, text, images=(), videos=()):
    return Chat(*load_for_inference(model), **GENERATION_OPTIONS).ask(text, images, videos)


@pytest.mark.parametrize("kind", ["uvu_dir", "haplo_dir", "qwen3_vl", "llava_next"])
def test_predict_answers_every_file_in_media_directory(tmp_path, request, stock_dir, kind):
    model = request.getfixturevalue(kind) if kind.endswith("_dir") else stock_dir(kind)
    (directory := tmp_path / "my files").joinpath("test").mkdir(parents=True)
    tiny.create_image().save(image := directory / "test/é.JPG")
    video, output_file = tiny.write_video(directory / "clip.mp4", 2), tmp_path / "out.jsonl"
    flags = ["--data", directory, "--prompt", "What?", "--out", output_file, "--max-new-tokens", 3]
    assert main(["predict", str(model), *map(str, flags)]) == 0
    rows = read_table(output_file)
    assert all(0 < row.pop("confidence") <= 1 for row in rows)
    assert rows == [
        {"video": "clip.mp4", "prediction": ask_chat(model, "What?", videos=[video]), "cut_short": True},
        {"image": "test/é.JPG", "prediction": ask_chat(model, "What?", [image]), "cut_short": True},
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my files", "out.jsonl"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_predict_preserves_columns_and_row_order(tmp_path, uvu_dir, suffix):
    tiny.create_image().save(image := tmp_path / "a.png")
    (data := tmp_path / "rows.csv").write_text(
        "SKU,image,Question,note\n007,a.png,Which?,=1+1\n008,gone.png,Which?,-5\n009,a.png,,@x\n010,,Hi,ok\n"
    )
    counts = predict(
        uvu_dir,
        data,
        output_file := tmp_path / f"out.{suffix}",
        prompt="Briefly.",
        columns=["empty_image=text"],
        max_bad_share=0.25,
        **GENERATION_OPTIONS,
    )
    rows = read_table(output_file)
    assert counts == {"answered": 3, "cut_short": 3, "skipped": 1} and [row["SKU"] for row in rows] == [
        "007",
        "008",
        "009",
        "010",
    ]
    assert [row["note"] for row in rows] == (
        ["'=1+1", "-5", "'@x", "ok"] if suffix == "csv" else ["=1+1", "-5", "@x", "ok"]
    )
    assert "line 3" in rows[1]["prediction_error"] and not rows.pop(1)["prediction"]
    expected = [
        ask_chat(uvu_dir, "Which?\nBriefly.", [image]),
        ask_chat(uvu_dir, "Briefly.", [image]),
        ask_chat(uvu_dir, "Hi\nBriefly."),
    ]
    assert [row["prediction"].removeprefix("'") for row in rows] == expected


def test_predict_omits_answers_from_prompts(tmp_path, uvu_dir):
    rows = [
        {"messages": tiny.create_conversation("Hi")},
        {"messages": tiny.create_conversation("Hi", answer="secret")},
        {"question": "Hi", "choices": ["x", "y"]},
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    predict(uvu_dir, data, tmp_path / "out.jsonl", **GENERATION_OPTIONS)
    expected = [ask_chat(uvu_dir, "Hi")] * 2 + [ask_chat(uvu_dir, "Hi\nA. x\nB. y\nAnswer with the letter.")]
    assert [row["prediction"] for row in read_table(tmp_path / "out.jsonl")] == expected


def test_interrupted_prediction_resumes(tmp_path, monkeypatch, uvu_dir, photos_dir):
    options = {"prompt": "What?", "batch_size": 1, **GENERATION_OPTIONS}
    predict(uvu_dir, photos_dir, tmp_path / "unbroken.csv", **options)
    responses = interrupt_after(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        predict(uvu_dir, photos_dir, tmp_path / "out.csv", **options)
    predict(uvu_dir, photos_dir, tmp_path / "out.csv", **options)
    assert len(responses) == 4 and (tmp_path / "out.csv").read_bytes() == (tmp_path / "unbroken.csv").read_bytes()


@pytest.mark.parametrize(
    ("row", "name", "message"),
    [
        ({"image": "a.png"}, "out.jsonl", "Add --prompt"),
        ({"question": "Hi", "photo": "a.png", "mask": "b.png"}, "out.jsonl", "'mask' holds 'b.png'"),
        ({"question": "Hi", "image": None, "prediction": "old"}, "out.jsonl", "would be overwritten"),
        ({"question": "Hi"}, "out.xlsx", "Cannot tell a format"),
        ({"question": "Hi"}, "rows.jsonl", "already exists"),
    ],
)
def test_predict_refuses_invalid_input(tmp_path, uvu_dir, row, name, message):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=message):
        predict(uvu_dir, tmp_path / "rows.jsonl", tmp_path / name)


def test_predict_asks_question_in_text_field(tmp_path, uvu_dir):
    tiny.create_image().save(image := tmp_path / "a.png")
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"question_id": 1, "image": "a.png", "text": "Legs?"}))
    predict(uvu_dir, data, tmp_path / "out.jsonl", prompt="Briefly.", **GENERATION_OPTIONS)
    assert read_table(tmp_path / "out.jsonl")[0]["prediction"] == ask_chat(uvu_dir, "Legs?\nBriefly.", [image])


def test_predict_preserves_json_keys_and_numbers(tmp_path, uvu_dir):
    tiny.create_image().save(tmp_path / "a.png")
    changes = {"q7": "-3.5%", "q8": "+1,200.50", "q9": "-1+cmd()"}
    rows = {key: {"image": "a.png", "question": "Hi", "change": change} for key, change in changes.items()}
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    predict(uvu_dir, data, tmp_path / "out.csv", **GENERATION_OPTIONS)
    actual = {row["id"]: row["change"] for row in read_table(tmp_path / "out.csv")}
    assert actual == changes | {"q9": "'-1+cmd()"}
