"""`train` on a task, and the commands that then use its result."""

import json
from importlib.util import find_spec

import datasets
import pytest
from PIL import Image
from transformers import TrainerCallback

from pixelvl.building import merge_adapter
from pixelvl.cli.main import main
from pixelvl.evaluation.prediction import predict
from pixelvl.evaluation.run import evaluate_data
from pixelvl.export.stock_checkpoint import export_model
from pixelvl.hub import push_to_hub
from pixelvl.loading import load_model, load_processor
from pixelvl.tasks import load_box_format, load_task
from pixelvl.training import train
from pixelvl.training.task_metrics import TaskEvaluator
from pixelvl_core.errors import InputError
from runs import QUIET, load_weights, run_on_two_ranks
from scripted_answers import write_image_rows

CAT = {"label": "cat", "box": [20, 20, 100, 100]}


@pytest.fixture
def colors_directory(tmp_path):
    for name in ("red", "blue"):
        (tmp_path / "colors" / name).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (64 + index, 64), name).save(tmp_path / "colors" / name / f"{index}.png")
    return tmp_path / "colors"


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.slow
def test_trained_classifier_needs_only_images(tmp_path, uvu_dir, colors_directory, capsys):
    run, options = tmp_path / "run", {"learning_rate": 0.01, "max_steps": 20, "eval_steps": 10, **QUIET}
    metrics = train(
        "sft", model=uvu_dir, data=colors_directory, output_dir=run, prompt="Hue?", eval_fraction=0.25, **options
    )
    assert "Task: classification into 2 classes" in capsys.readouterr().err
    assert (metrics["eval_accuracy"], metrics["eval_macro_f1"]) == (1, 1)
    assert [entry["step"] for entry in read_lines(run / "metrics.jsonl") if "eval_accuracy" in entry] == [0, 10, 20]
    last_answer = read_lines(run / "sample_answers.jsonl")[-1]
    assert last_answer["step"] == 20 and last_answer["prediction"] == last_answer["reference"]

    assert evaluate_data(run, run / "held_out.jsonl", tmp_path / "scores")["macro_f1"] == 1
    predict(run, colors_directory / "blue", tmp_path / "out.jsonl")
    assert all(row["prediction"] == "blue" and row["confidence"] > 0.5 for row in read_lines(tmp_path / "out.jsonl"))


@pytest.mark.slow
def test_qwen_learns_coco_boxes_in_its_own_format(tmp_path, stock_dir):
    for name, color in {"cat.png": "red", "empty.png": "blue"}.items():
        Image.new("RGB", (200, 100), color).save(tmp_path / name)
    images = [{"id": name, "file_name": f"{name}.png", "width": 200, "height": 100} for name in ("cat", "empty")]
    annotations = [{"image_id": "cat", "category_id": 1, "bbox": [20, 20, 80, 80]}]
    data, run = tmp_path / "instances.json", tmp_path / "run"
    data.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]})
    )
    options = {"learning_rate": 0.01, "max_steps": 80, "warmup_steps": 0, "max_image_tokens": 4, **QUIET}
    train("sft", model=stock_dir("qwen3_vl"), data=data, output_dir=run, **options)
    results = evaluate_data(run, data, tmp_path / "scores", constrain=False)
    predictions = [sample["prediction"] for sample in read_lines(tmp_path / "scores/samples.jsonl")]
    assert predictions == ['[{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}]', "[]"] and results["map"] == 1


@pytest.mark.slow
def test_streamed_records_are_trained_in_schema_order(tmp_path, uvu_dir):
    rows = [{"answer": '{"a": true,"b": false}'}, {"answer": '{"b": true, "a": true}'}]
    data, run = write_image_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    stream = datasets.Dataset.from_list(read_lines(data)).to_iterable_dataset()
    options = {"media_root": str(tmp_path), "streaming": True, "max_steps": 1, **QUIET}
    assert "eval_field_f1" in train("lora", model=uvu_dir, data=stream, eval_data=stream, output_dir=run, **options)
    field_order = list(load_task(run).schema["properties"])
    assert all(list(json.loads(line["reference"])) == field_order for line in read_lines(run / "sample_answers.jsonl"))


@pytest.mark.slow
def test_task_survives_merge_export_and_push(tmp_path, stock_dir):
    data, run = write_image_rows(tmp_path / "rows.jsonl", [{"detections": [CAT]}]), tmp_path / "run"
    options = {"max_steps": 1, "prompt": "Find {cats}.", **QUIET, "save_strategy": "steps"}
    train("lora", model=stock_dir("qwen3_vl"), data=data, output_dir=run, **options)
    task = load_task(run)
    assert (task.prompt, task.classes, task.box_format.name) == ("Find {cats}.", ["cat"], "qwen3_vl")
    merge_adapter(run, tmp_path / "merged")
    export_model(run, tmp_path / "exported")
    assert [load_task(tmp_path / name) for name in ("merged", "exported", "run/checkpoint-1")] == [task] * 3
    upload = push_to_hub(run, "ada/cats", merge=True, dry_run=True)
    assert "task.json" in upload.files and '"text": "Find {cats}."}]' in upload.card

    text_data = write_image_rows(tmp_path / "text.jsonl", [{"caption": "A cat."}])
    train("lora", model=run, data=text_data, output_dir=tmp_path / "text", max_steps=1, **QUIET)
    assert load_task(tmp_path / "text") is None and load_box_format(tmp_path / "text").name == "fractions"


@pytest.mark.slow
def test_early_stopping_keeps_the_checkpoint_with_the_best_task_metric(tmp_path, uvu_dir, monkeypatch):
    scores = iter([0.2, 0.9, 0.5, 0.4, 0.9])
    monkeypatch.setattr(TaskEvaluator, "evaluate", lambda *_: {"field_f1": next(scores)})
    data, run = (
        write_image_rows(tmp_path / "rows.jsonl", [{"answer": {"total": n}} for n in range(4)]),
        tmp_path / "run",
    )
    options = {"eval_fraction": 0.25, "eval_steps": 1, "eval_on_start": False, "max_steps": 20, "warmup_steps": 0}
    options |= {"metric_for_best_model": "field_f1", "early_stopping_patience": 2, "disable_tqdm": True}
    train("lora", model=uvu_dir, data=data, output_dir=run, **options)
    assert max(entry["step"] for entry in read_lines(run / "metrics.jsonl")) == 4
    final_weights, best_weights = load_weights(run), load_weights(run / "checkpoint-2")
    assert all(final_weights[name].equal(best_weights[name]) for name in best_weights)


@pytest.mark.slow
def test_generation_during_evaluation_does_not_change_training(tmp_path, vlm_dir, colors_directory):
    for row_count in (0, 8):
        options = {"eval_fraction": 0.25, "eval_steps": 1, "max_steps": 3, "lora_dropout": 0.1, **QUIET}
        train(
            "lora",
            model=vlm_dir,
            data=colors_directory,
            output_dir=tmp_path / str(row_count),
            eval_generation_rows=row_count,
            **options,
        )
    expected, actual = load_weights(tmp_path / "0"), load_weights(tmp_path / "8")
    assert all(actual[name].equal(expected[name]) for name in expected)


@pytest.mark.slow
def test_two_ranks_log_the_metrics_of_eval(tmp_path, uvu_dir):
    data = write_image_rows(tmp_path / "rows.jsonl", [{"label": name} for name in ("a", "b", "c")])
    flags = ["--model", uvu_dir, "--data", data, "--out", tmp_path / "run", "--max_steps=1", "--use_cpu"]
    (held_out := tmp_path / "held_out.jsonl").write_text(data.read_text())
    metrics = json.loads(run_on_two_ranks("-m", "pixelvl", "train", "lora", "--eval_data", held_out, *flags).stdout)
    assert metrics["eval_macro_f1"] == evaluate_data(tmp_path / "run", data, tmp_path / "scores")["macro_f1"]


@pytest.mark.slow
@pytest.mark.parametrize("has_processor", [False, True])
def test_train_takes_a_loaded_model_and_callbacks(tmp_path, uvu_dir, colors_directory, has_processor):
    class StopCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    model = load_model(uvu_dir)
    source = (model, load_processor(uvu_dir)) if has_processor else model
    options = {"max_steps": 9, "warmup_steps": 0, **QUIET}
    train(
        "sft", model=source, data=colors_directory, output_dir=tmp_path / "run", callbacks=[StopCallback()], **options
    )
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 1
    name = next(name for name in model.state_dict() if name.endswith("mlp.up_proj.weight"))
    weights = [load_weights(directory)[name] for directory in (tmp_path / "run", uvu_dir)]
    assert [model.state_dict()[name].equal(weight) for weight in weights] == [True, False]


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("trackio") and find_spec("tensorboard")), reason="needs the extra `tracking`")
def test_trackers_receive_the_task_metrics(tmp_path, uvu_dir, colors_directory, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from trackio.sqlite_storage import SQLiteStorage

    options = {"report_to": ["tensorboard", "trackio"], "project": "colors", "run_name": "first", **QUIET}
    metrics = train(
        "lora",
        model=uvu_dir,
        data=colors_directory,
        output_dir=tmp_path / "run",
        eval_fraction=0.25,
        max_steps=1,
        **options,
    )
    events = EventAccumulator(str(next((tmp_path / "run").glob("runs/*")))).Reload()
    assert events.Scalars("eval/accuracy")[-1].value == metrics["eval_accuracy"]
    logs = SQLiteStorage.get_logs("colors", "first")
    assert [entry["eval/accuracy"] for entry in logs if "eval/accuracy" in entry][-1] == metrics["eval_accuracy"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "ocr"], "task is 'ocr'"),
        (["--task", "extraction"], "is not a JSON object"),
        (["--box_format", "qwen3_vl"], "but the task is classification"),
        (["--schema", "missing.json"], "cannot be read"),
        (["--eval_fraction", "0.25", "--metric_for_best_model", "map"], "such as loss, accuracy, macro_f1"),
        (["--early_stopping_patience", "2"], "requires held-out rows"),
    ],
)
def test_invalid_task_options_are_refused(tmp_path, uvu_dir, colors_directory, capsys, flags, message):
    arguments = ["--model", str(uvu_dir), "--data", str(colors_directory), "--out", str(tmp_path / "run")]
    assert main(["train", "lora", *arguments, *flags]) == 1 and message in capsys.readouterr().err


def test_row_that_violates_the_schema_is_named(tmp_path, uvu_dir):
    data = write_image_rows(tmp_path / "rows.jsonl", [{"answer": {"total": 7}}, {"answer": {"total": "7"}}])
    schema = {"type": "object", "properties": {"total": {"type": "number"}}}
    with pytest.raises(InputError, match="line 2: The answer violates the schema at total"):
        train("lora", model=uvu_dir, data=data, output_dir=tmp_path / "run", schema=schema)
