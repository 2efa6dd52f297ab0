import json

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
from pixelvl.cli.main import main
from pixelvl.data.conversations import to_conversation
from pixelvl.evaluation.comparison import compare_runs
from pixelvl.evaluation.results import read_samples
from pixelvl.evaluation.run import evaluate_data
from pixelvl_core.errors import InputError
from runs import create_dataset, run_on_two_ranks
from scripted_answers import interrupt_after, script_answers

GENERATION_OPTIONS = {"max_new_tokens": 4, "batch_size": 3}


def write_rows(file, rows):
    for seed in range(3):
        tiny.create_image(64 + 32 * seed, 64, seed).save(file.parent / f"{seed}.png")
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def questions(tmp_path):
    rows = [{"question": "Why? " * (1 + n), "answer": "red", "category": "ab"[n % 2]} for n in range(8)]
    return write_rows(
        tmp_path / "rows.jsonl", [row | {"image": f"{n % 3}.png"} for n, row in enumerate(rows[:7])] + rows[7:]
    )


@pytest.mark.parametrize("fixture_name", ["uvu_dir", "haplo_dir", "vlm_dir"])
def test_predictions_match_generate_in_row_order(request, fixture_name, questions, tmp_path):
    directory = request.getfixturevalue(fixture_name)
    evaluate_data(directory, questions, tmp_path / "out", **GENERATION_OPTIONS)
    model, processor = AutoModelForImageTextToText.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
    for line, sample in zip(questions.read_text().splitlines(), read_samples(tmp_path / "out"), strict=True):
        row = json.loads(line)
        inputs = tiny.encode_conversations(
            processor,
            [tiny.create_conversation(row["question"], [str(tmp_path / row["image"])] if "image" in row else [])],
        )
        new_ids = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
        assert sample["prediction"] == processor.decode(new_ids, skip_special_tokens=True).strip()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "report.html",
        "results.json",
        "samples.jsonl",
    ]


@pytest.mark.parametrize(
    ("scorer", "row", "answers", "expected_scores"),
    [
        ("multiple_choice", {"question": "Pet?", "choices": ["cat", "dog"], "answer": 1}, ["dog", "?"], [1, 0]),
        ("yes_no", {"question": "There?", "answer": "no"}, ["There is no dog.", "Perhaps"], [1, 0]),
        ("vqa", {"question": "Votes?", "answers": ["x"] * 2 + ["y"] * 8}, ["x", ""], [0.6, 0]),
        ("boxes", {"question": "Where?", "answer": "[0, 0, 0.5, 0.5]"}, ["[0, 0, 32, 32]", "left"], [1, 0]),
        (
            "yes_no",
            {"texts": [{"user": "A?", "assistant": "Yes"}, {"user": "B?", "assistant": "No"}]},
            ["no", "?"],
            [1, 0],
        ),
    ],
)
def test_eval_command_selects_scorer(uvu_dir, tmp_path, monkeypatch, capsys, scorer, row, answers, expected_scores):
    rows = [row | {"image": f"{index}.png", "category": name, "id": name} for index, name in enumerate("xy")]
    script_answers(monkeypatch, {"0.png": answers[0], "1.png": answers[1]})
    file = write_rows(tmp_path / "rows.jsonl", rows)
    assert main(["eval", str(uvu_dir), "--data", str(file), "--out", str(tmp_path / "out")]) == 0
    results, samples = json.loads((tmp_path / "out" / "results.json").read_text()), read_samples(tmp_path / "out")
    assert [sample["score"] for sample in samples] == pytest.approx(expected_scores) and samples[0]["id"] == "x"
    assert results["scorer"] == scorer and results["categories"]["x"]["accuracy"] == pytest.approx(expected_scores[0])
    output = capsys.readouterr().out
    assert f"{expected_scores[0] / 2:.1%}" in output and "1 answer(s) could not be parsed" in output
    assert str(tmp_path) not in str(results)


def test_named_scorer_refuses_reference_that_it_cannot_parse(uvu_dir, questions, tmp_path):
    with pytest.raises(InputError, match=r"line 1: The scorer boxes cannot read the reference 'red'"):
        evaluate_data(uvu_dir, questions, tmp_path / "out", scorer="boxes")


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["cat", "dog"], "answer": 1},
        {"options": "['cat', 'dog']", "answer": "1"},
        {"options": {"A": "cat", "B": "dog"}, "answer": "dog"},
        {"choices": {"text": ["cat", "dog"], "label": ["A", "B"]}, "answer": "(b)"},
        {"A": "cat", "B": "dog", "C": "", "answer": "B"},
    ],
)
def test_choices_are_formatted_into_training_conversation(fields):
    turns = [message["content"][0]["text"] for message in to_conversation({"question": "Pet?", **fields})]
    assert turns == ["Pet?\nA. cat\nB. dog\nAnswer with the letter.", "B"]


def test_source_with_mixed_rows_has_one_scorer(uvu_dir, tmp_path, monkeypatch, capsys):
    cases = {"Year?": (2019, "1950"), "Share?": (2.5, "2.55"), "Box?": ([0.1, 0.1, 0.5, 0.5], "[0.1, 0.1, 0.5, 0.5]")}
    cases |= {"Which?": (["A", "C"], "A"), "True?": ("yes", "Yes."), "Colour?": ("white", "It is white.")}
    file = write_rows(
        tmp_path / "rows.jsonl", [{"image": "0.png", "question": q, "answer": a} for q, (a, _) in cases.items()]
    )
    script_answers(monkeypatch, {question: answer for question, (_, answer) in cases.items()})
    assert main(["eval", str(uvu_dir), "--data", str(file), "--out", str(tmp_path / "out")]) == 0
    assert [sample["score"] for sample in read_samples(tmp_path / "out")] == [0, 0, 1, 0, 1, 0]
    assert {sample["scorer"] for sample in read_samples(tmp_path / "out")} == {"exact"}
    assert "1 answer(s) contain the reference" in capsys.readouterr().out


def test_training_rows_are_scored_only_on_request(uvu_dir, tmp_path):
    create_dataset(2).remove_columns("images").to_parquet(tmp_path / "data" / "train-0.parquet")
    with pytest.raises(InputError, match="add --split train"):
        evaluate_data(uvu_dir, tmp_path / "data", tmp_path / "out")
    results = evaluate_data(uvu_dir, tmp_path / "data", tmp_path / "out", split="train", instruction="Briefly.")
    assert results["settings"]["split"] == "train" and read_samples(tmp_path / "out")[0]["question"].endswith(
        "?\nBriefly."
    )


def test_interrupted_run_resumes(uvu_dir, haplo_dir, questions, tmp_path, monkeypatch):
    expected = evaluate_data(uvu_dir, questions, tmp_path / "whole", **GENERATION_OPTIONS)
    responses = interrupt_after(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        evaluate_data(uvu_dir, questions, tmp_path / "out", **GENERATION_OPTIONS)
    with (tmp_path / "out" / "unfinished" / "answers-0.jsonl").open("a") as file:
        file.write('\n{"cut')
    with pytest.raises(InputError, match="unfinished run whose weights"):
        evaluate_data(haplo_dir, questions, tmp_path / "out", **GENERATION_OPTIONS)
    with pytest.raises(InputError, match="unfinished run whose limit"):
        evaluate_data(uvu_dir, questions, tmp_path / "out", limit=2, **GENERATION_OPTIONS)
    assert evaluate_data(uvu_dir, questions, tmp_path / "out", **GENERATION_OPTIONS) == expected and len(responses) == 8
    assert read_samples(tmp_path / "out") == read_samples(tmp_path / "whole")
    with pytest.raises(InputError, match="already exists"):
        evaluate_data(uvu_dir, questions, tmp_path / "out", **GENERATION_OPTIONS)


@pytest.mark.slow
def test_two_processes_match_one_process(tuned_dirs, questions, tmp_path):
    expected = evaluate_data(tuned_dirs[1], questions, tmp_path / "one", **GENERATION_OPTIONS)
    options = ["--data", questions, "--out", tmp_path / "two", "--max-new-tokens=4", "--batch-size=3"]
    process = run_on_two_ranks("-m", "pixelvl", "eval", tuned_dirs[1], *options)
    assert process.stdout.count("accuracy") == 1
    assert json.loads((tmp_path / "two" / "results.json").read_text()) == expected
    assert read_samples(tmp_path / "two") == read_samples(tmp_path / "one")


def test_invalid_rows_are_reported_and_skipped_within_max_bad_share(uvu_dir, questions, tmp_path):
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"(?s)line 3: Cannot read image.*2 of 8 rows"):
        evaluate_data(uvu_dir, questions, tmp_path / "out", **GENERATION_OPTIONS)
    results = evaluate_data(uvu_dir, questions, tmp_path / "out", max_bad_share=0.3, **GENERATION_OPTIONS)
    assert (results["rows"], results["skipped"]) == (6, 2)
    assert [sample["row"] for sample in read_samples(tmp_path / "out") if sample["score"] is None] == [3, 6]


def test_compare_runs_pairs_rows(uvu_dir, questions, tmp_path, monkeypatch, capsys):
    for name, correct_rows in (("a", {0, 1}), ("b", {1, 2, 3, 4})):
        script_answers(monkeypatch, {"Why? " * (1 + n): "red" if n in correct_rows else "blue" for n in range(8)})
        evaluate_data(uvu_dir, questions, tmp_path / name)
    result = compare_runs(tmp_path / "a", tmp_path / "b")
    assert (result["difference"], result["better"], result["worse"]) == (0.25, 3, 1)
    assert result["confidence_interval"][0] < 0 < 0.25 < result["confidence_interval"][1]
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0 and "+25.0%" in capsys.readouterr().out
    evaluate_data(uvu_dir, questions, tmp_path / "c", limit=5)
    with pytest.raises(InputError, match="8 and 5 rows"):
        compare_runs(tmp_path / "a", tmp_path / "c")


def test_official_scorer_gets_cleaned_answers_and_compare_reports_instruction(monkeypatch, tmp_path, uvu_dir):
    answers = {"Share?": "<think>6?</think>0.62.", "When?": "In 2019 it was 12.5"}
    script_answers(monkeypatch, answers)
    file = write_rows(
        tmp_path / "rows.jsonl", [{"question": "Share?", "answer": "62%"}, {"question": "When?", "answer": "12.5"}]
    )
    official = evaluate_data(uvu_dir, file, tmp_path / "official", scorer="chartqa")
    assert official["accuracy"] == 0.5 and "full stop" in official["settings"]["clean_up"]
    assert evaluate_data(uvu_dir, file, tmp_path / "a")["wordy"] == 1
    evaluate_data(uvu_dir, file, tmp_path / "b", instruction="Be brief.")
    assert compare_runs(tmp_path / "a", tmp_path / "b")["settings"] == {"instruction": [None, "Be brief."]}
