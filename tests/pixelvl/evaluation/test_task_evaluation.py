"""`eval`, `predict` and `compare` on classification, extraction and detection."""

import json
import re
import shutil
from pathlib import Path

import datasets
import jsonschema
import pytest
from PIL import Image

import tiny
from pixelvl.cli.main import main
from pixelvl.evaluation.comparison import compare_runs
from pixelvl.evaluation.prediction import predict
from pixelvl.evaluation.results import read_samples
from pixelvl.evaluation.run import evaluate_data
from pixelvl.loading import load_processor
from pixelvl.tasks import ClassificationTask, DetectionTask
from pixelvl.tasks.example_text import get_question
from pixelvl.tasks.storage import serialize_task
from pixelvl_core.errors import InputError
from scripted_answers import script_answers, write_image_rows

RECORD = {"answer": "yes", "total": 42}
CAT, DOG = {"label": "cat", "box": [20, 20, 100, 100]}, {"label": "dog", "box": [120, 0, 200, 50]}


def score_answers(monkeypatch, tmp_path, model, rows, answers, **options):
    script_answers(monkeypatch, {f"{index}.png": answer for index, answer in enumerate(answers)})
    results = evaluate_data(model, write_image_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", **options)
    return results, [sample["score"] for sample in read_samples(tmp_path / "out")]


def copy_with_task(model_directory, tmp_path, task):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    (directory / "task.json").write_text(json.dumps(serialize_task(task)))
    return directory


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("task", [None, "text"])
def test_json_is_scored_by_its_value(monkeypatch, tmp_path, uvu_dir, task):
    expected_scores = {
        '{"total": 42.0, "answer": "yes"}': 1,
        '```json\n{"answer": "yes", "total": 42}\n```': 1,
        '{"answer": "yes", "total": 42': 0,
        "answer yes total 42": 0,
        '{"answer": "yes", "total": 7}': 0,
    }
    rows = [{"question": "Read.", "answer": RECORD}] * len(expected_scores)
    results, scores = score_answers(monkeypatch, tmp_path, uvu_dir, rows, expected_scores, task=task)
    assert scores == list(expected_scores.values()) and results["scorer"] == ("exact" if task else "extraction")


@pytest.mark.parametrize("task", [None, "text"])
def test_wrong_record_that_holds_a_box_scores_zero(monkeypatch, tmp_path, uvu_dir, task):
    record = {"total": 42, "box": [0.1, 0.1, 0.5, 0.5]}
    rows, answers = [{"question": "Find the total.", "answer": record}], [json.dumps(record | {"total": 7})]
    assert score_answers(monkeypatch, tmp_path, uvu_dir, rows, answers, task=task)[1] == [0]


def test_json_validity_is_measured_without_the_constraint(monkeypatch, tmp_path, uvu_dir, capsys):
    free_answers = iter([json.dumps(RECORD), '{"total": 1}', "Sorry", "{"])
    script_answers(monkeypatch, lambda _, grammar: '{"answer": "yes", "total": 7}' if grammar else next(free_answers))
    file = write_image_rows(tmp_path / "rows.jsonl", [{"answer": RECORD}] * 4)
    assert main(["eval", str(uvu_dir), "--data", str(file), "--out", str(tmp_path / "out")]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [results[name] for name in ("field_f1", "json_validity", "schema_validity")] == [0.5, 0.5, 0.25]
    assert (results["fields"]["answer"]["f1"], results["fields"]["total"]["f1"]) == (1, 0)
    captured = capsys.readouterr()
    assert re.search(r"field_f1 +50.0%", captured.out) and "Task: extraction of answer, total" in captured.err


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"detections": [CAT, DOG]}, {}),
        ({"question": "Find them.", "answer": [CAT, DOG]}, {}),
        ({"question": "Find them.", "answer": [CAT, DOG]}, {"scorer": "boxes"}),
        ({"question": "Find them.", "answer": "cat: [20, 20, 100, 100]\ndog: [120, 0, 200, 50]"}, {}),
    ],
)
def test_boxes_with_swapped_labels_score_zero(monkeypatch, tmp_path, uvu_dir, row, options):
    answers = [json.dumps([DOG, CAT]), json.dumps([CAT | {"label": "dog"}, DOG | {"label": "cat"}])]
    assert score_answers(monkeypatch, tmp_path, uvu_dir, [row] * 2, answers, **options)[1] == [1, 0]


@pytest.mark.parametrize("row", [{"detections": [CAT]}, {"question": "Where?", "answer": "[0.1, 0.2, 0.5, 1.0]"}])
@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("qwen3_vl", '```json\n[\n\t{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}\n]\n```'),
        ("qwen2_vl", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,1000)<|box_end|>"),
        ("qwen2_5_vl", None),
    ],
)
def test_correct_box_in_a_qwen_format_scores_one(monkeypatch, tmp_path, stock_dir, kind, answer, row):
    if answer is None:
        images = load_processor(stock_dir(kind)).image_processor
        _, height, width = images(tiny.create_image(200, 100))["image_grid_thw"][0].mul(images.patch_size).tolist()
        answer = json.dumps([{"bbox_2d": [width // 10, height // 5, width // 2, height], "label": "cat"}])
    results, scores = score_answers(monkeypatch, tmp_path, stock_dir(kind), [row], [answer])
    assert scores == [1] and results["settings"]["box_format"] == kind
    assert results.get("map_50") == (1 if "detections" in row else None)


@pytest.mark.parametrize(
    ("question", "reference", "answer", "expected"),
    [
        ("Total?", "199.99", "191.00", 0),
        ("Total?", "199.90", "199.9", 1),
        ("Blood group?", "A negative", "negative", 0),
        ("Blood group?", "A negative", "a negative", 1),
        ("Power?", "10²", "102", 0),
        ("Power?", "10²", "10^2", 1),
        ("Transcribe.", "Who? Answer: Bob", "Bob", 0),
        ("Transcribe.", "Who? Answer: Bob", "Who? Answer: Bob", 1),
        ("Pick.\nA. x\nB. y\nC. z", "C", "答案是C。", 1),
        ("Pick.\nA. x\nB. y\nC. z", "C", "\uff08C\uff09", 1),
        ("Pick.\nA. x\nB. y\nC. z", "C", "\uff23", 1),
        ("Pick.\nA. x\nB. y\nC. z", "AC", "A, C", 1),
        ("Pick.\nA. x\nB. y\nC. z", "AC", "A", 0),
        ("Which letters?", "AC", "A, C", 1),
        ("Colour?", "<think>Not blue.</think>Red.", "Red.", 1),
    ],
)
def test_default_scorer_gives_expected_score(monkeypatch, tmp_path, uvu_dir, question, reference, answer, expected):
    rows = [{"question": question, "answer": reference}]
    assert score_answers(monkeypatch, tmp_path, uvu_dir, rows, [answer])[1] == [expected]
    assert "<think>" not in read_samples(tmp_path / "out")[0]["reference"]


def test_class_directories_give_known_classes_and_paths_that_open(tmp_path, uvu_dir):
    for seed, name in enumerate(["dent", "scratch"]):
        (tmp_path / "parts" / name).mkdir(parents=True)
        tiny.create_image(seed=seed).save(tmp_path / "parts" / name / "0.png")
    results = evaluate_data(uvu_dir, tmp_path / "parts", tmp_path / "out")
    samples = read_samples(tmp_path / "out")
    assert [sample["media"] for sample in samples] == [
        [str(tmp_path / f"parts/{name}/0.png")] for name in results["classes"]
    ]
    assert all(sample["prediction"] in ("dent", "scratch") and 0 < sample["confidence"] < 1 for sample in samples)
    assert list(map(sum, results["confusion_matrix"])) == [1, 1] and results["unparsed"] == 0


def test_embedded_images_are_saved_and_runs_stay_comparable(tmp_path, uvu_dir):
    image = tiny.create_image()
    rows = datasets.Dataset.from_list([{"image": image, "question": "Colour?", "answer": "red"}])
    for name in ("first", "second"):
        evaluate_data(uvu_dir, rows, tmp_path / name, max_new_tokens=1)
    [path] = read_samples(tmp_path / "first")[0]["media"]
    assert Path(path).is_relative_to(tmp_path / "first") and Image.open(path).tobytes() == image.tobytes()
    assert compare_runs(tmp_path / "first", tmp_path / "second")["rows"] == 1


def test_saved_task_supplies_prompt_and_classes(monkeypatch, tmp_path, uvu_dir):
    task = ClassificationTask(classes=["cat", "dog", "owl"], prompt="Which pet?")
    requests = []
    script_answers(monkeypatch, lambda prompt, grammar: requests.append((get_question(prompt), grammar)) or "owl")
    file = write_image_rows(tmp_path / "rows.jsonl", [{"label": "cow"}])
    results = evaluate_data(copy_with_task(uvu_dir, tmp_path, task), file, tmp_path / "out")
    assert requests == [("Which pet?", task.grammar)] and list(results["classes"]) == ["cat", "dog", "owl", "cow"]


def test_compare_lists_changed_rows_and_task_metrics(monkeypatch, tmp_path, uvu_dir, capsys):
    file = write_image_rows(tmp_path / "rows.jsonl", [{"answer": RECORD}] * 3)
    wrong, half_right = {"answer": "no", "total": 0}, RECORD | {"total": 0}
    for name, records in {"a": [RECORD, RECORD, wrong], "b": [RECORD, wrong, half_right]}.items():
        script_answers(monkeypatch, {f"{index}.png": json.dumps(record) for index, record in enumerate(records)})
        evaluate_data(uvu_dir, file, tmp_path / name)
    comparison = compare_runs(tmp_path / "a", tmp_path / "b")
    changes = [(row["row"], row["first_score"], row["second_score"]) for row in comparison["changed"]]
    assert changes == [(2, 1, 0), (3, 0, 0.5)] and comparison["metrics"]["field_f1"] == pytest.approx([2 / 3, 1 / 2])
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0 and "0 to 0.5" in capsys.readouterr().out


def test_users_scorer_is_a_file_or_a_callable(monkeypatch, tmp_path, uvu_dir):
    script_answers(monkeypatch, {"0.png": "abc", "1.png": "abcd"})
    file = write_image_rows(tmp_path / "rows.jsonl", [{"question": "Text?", "answer": "xyz", "id": 1}] * 2)
    (tmp_path / "mine.py").write_text("def has_length(a, b, row):\n    return len(a) == len(b) * row['id']\n")
    results = evaluate_data(uvu_dir, file, tmp_path / "a", scorer=f"{tmp_path}/mine.py:has_length")
    assert (results["accuracy"], results["scorer"]) == (0.5, "has_length")
    with pytest.raises(InputError, match="line 1: The scorer <lambda> returned 3, not a number from 0 to 1"):
        evaluate_data(uvu_dir, file, tmp_path / "b", scorer=lambda prediction, reference: len(prediction))
    script_answers(monkeypatch, {})  # the answers are reused
    assert (
        evaluate_data(uvu_dir, file, tmp_path / "b", scorer=lambda prediction, _: len(prediction) / 4)["accuracy"]
        == 7 / 8
    )
    for scorer, message in [
        (f"{tmp_path}/mine.py:other", "has no function"),
        ("mine.py", "names no"),
        (abs, "cannot be"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate_data(uvu_dir, file, tmp_path / "c", scorer=scorer)


def test_untrained_model_gives_schema_valid_records(tmp_path, uvu_dir):
    file = write_image_rows(tmp_path / "rows.jsonl", [{"answer": {"shop": "Café", "paid": True}}])
    results = evaluate_data(uvu_dir, file, tmp_path / "out")
    [sample] = read_samples(tmp_path / "out")
    assert list(json.loads(sample["prediction"])) == list(sample["field_confidence"]) == ["shop", "paid"]
    assert results["json_validity"] == 0


def test_predict_obeys_each_grammar_flag(tmp_path, uvu_dir, photos_dir):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))

    def run_predict(*flags):
        file = tmp_path / f"{flags[0][2:]}.jsonl"
        assert main(["predict", str(uvu_dir), "--data", str(photos_dir), "--out", str(file), "--limit=1", *flags]) == 0
        return read_rows(file)[0]

    row = run_predict("--schema", str(tmp_path / "schema.json"))
    jsonschema.validate(json.loads(row["prediction"]), schema)
    assert 0 < row["confidence"] <= row["field_confidence"]["ok"] < 1
    assert run_predict("--choices", "up", "down")["prediction"] in ("up", "down")
    assert re.fullmatch(r"\d{3}", run_predict("--regex", "[0-9]{3}", "--prompt", "Code?")["prediction"])
    assert run_predict("--json", "--max-new-tokens=3")["prediction"].startswith("{")
    with pytest.raises(InputError, match="--json and --regex"):
        predict(uvu_dir, photos_dir, tmp_path / "out.csv", json=True, regex="a")


def test_predict_needs_only_images_and_draws_pixel_boxes(monkeypatch, tmp_path, uvu_dir):
    model = copy_with_task(uvu_dir, tmp_path, DetectionTask(classes=["cat"], prompt="Find cats."))
    (tmp_path / "images").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "images/a.png")
    script_answers(monkeypatch, {"Find cats.": '[{"label": "cat", "box": [0.100, 0.200, 0.500, 0.900]}]'})
    predict(model, tmp_path / "images", tmp_path / "out.jsonl", draw=tmp_path / "drawn")
    assert read_rows(tmp_path / "out.jsonl")[0]["boxes"] == [
        {"label": "cat", "box": [20, 20, 100, 90], "confidence": 1}
    ]
    drawn = Image.open(tmp_path / "drawn/1-a.jpg")
    assert drawn.getpixel((60, 89))[1] > 150 and max(drawn.getpixel((150, 50))) < 20
