"""The five rules of docs/data.md, and the example types."""

import csv
import io
import json
import random
from itertools import islice

import datasets
import pytest
from PIL import Image

import tiny
from pixelvl.cli.main import main
from pixelvl.data import checked_rows, screening
from pixelvl.data.conversations import to_conversation
from pixelvl.data.examples import EXTRACTION_PROMPT, JsonRecord
from pixelvl.data.parsing import RowParser
from pixelvl.data.row_sizes import RowReader
from pixelvl.data.screening import RowValidator
from pixelvl.data.sources import ReadOptions, open_rows, open_stream
from pixelvl.data.splits import HELD_OUT_SPLITS, MissingSplitError
from pixelvl.evaluation.run import evaluate_data
from pixelvl.loading import load_processor
from pixelvl.training import train
from pixelvl_core.errors import InputError
from row_formatting import (
    build_llava_messages,
    build_messages,
    format_conversation,
    format_row,
    format_source,
    read_examples,
    write_jsonl,
    write_tar,
)
from runs import QUIET

QA = {"question": "Q", "answer": "A"}


def encode_image(image, image_format="png", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["answer", "completion", "response", "label"])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('["cat","sofa"]', '["cat","sofa"]'),
        ("['cat' 'sofa']", "['cat' 'sofa']"),
        (["cat", "sofa"], '["cat", "sofa"]'),
        ({"shop": "Café"}, '{"shop": "Café"}'),
        ([{"answer": "Café"}, {"role": "CEO"}], '[{"answer": "Café"}, {"role": "CEO"}]'),
        ("[]", "[]"),
        ([], "[]"),
        ({}, "{}"),
        (0, "0"),
    ],
)
def test_answer_is_verbatim_or_json(name, answer, expected):
    assert format_row({"question": "Q", name: answer}) == f"u:Q | a:{expected}"


def test_only_plural_fields_are_alternatives():
    example = RowParser().parse({"question": "Q", "answers": '["a", "b", "b"]'})
    assert (format_conversation(example.completion), example.references) == ("a:b", ["a", "b", "b"])
    row = {"image": "a.png", "caption": ["One.", "Two."]}
    with pytest.raises(InputError, match="--columns captions=caption"):
        format_row(row)
    assert format_row(row, ["captions=caption"]) == "u:[a.png]Describe the image. | a:One."


@pytest.mark.parametrize(("role", "expected"), [("answer_text", "B"), ("answer_letter", "A")])
def test_ambiguous_choice_is_refused_until_role_is_given(role, expected):
    row = {"question": "Blood group?", "choices": ["O", "A", "B", "AB"], "answer": "A"}
    with pytest.raises(InputError, match=f"ambiguous.*{role}=NAME"):
        format_row(row)
    assert format_row(row, [f"{role}=answer"]).endswith(f"a:{expected}")


@pytest.mark.parametrize("name", ["id", "path", "figure", "Bild"])
@pytest.mark.parametrize("value", ["scan_7", "a.jxl", "s3://bucket/a", "a.png"])
def test_table_without_image_column_is_refused(tmp_path, name, value):
    file = write_jsonl(tmp_path / "rows.jsonl", [QA, QA | {name: value}])
    with pytest.raises(InputError, match=f"no image column.*{name.lower()}.*--columns image="):
        open_rows(file)
    assert format_source(file, columns=[f"ignore={name}"]) == ["u:Q | a:A"] * 2


def test_text_only_rows_are_read_if_declared_or_beside_images(tmp_path, capsys):
    assert format_source(write_jsonl(tmp_path / "a.jsonl", [QA | {"id": 1}]), columns=["image="]) == ["u:Q | a:A"]
    tiny.create_image().save(tmp_path / "a.png")
    rows = [QA | {"id": 1}, QA | {"id": 2, "image": None}, QA | {"id": 3, "image": "a.png"}]
    assert main(["data", "check", str(write_jsonl(tmp_path / "b.jsonl", rows))]) == 0
    assert "Text only: 2. One image: 1." in capsys.readouterr().out
    chats = [{"id": 1, "messages": build_messages(content, "A")} for content in ("Q", [{"image": "a.png"}])]
    assert len(format_source(write_jsonl(tmp_path / "c.jsonl", chats))) == 2


def test_empty_csv_image_cell_is_refused_until_policy_is_given(tmp_path):
    (file := tmp_path / "rows.csv").write_text("image,question,answer\na.png,Q,A\n,R,B\n")
    with pytest.raises(InputError, match=r"line 3.*empty_image=text.*empty_image=previous"):
        open_rows(file)
    assert format_source(file, columns=["empty_image=text"])[1] == "u:R | a:B"
    assert format_source(file, columns=["empty_image=previous"])[1] == f"u:[{tmp_path}/a.png]R | a:B"


def test_unread_fields_are_listed_once(tmp_path, capsys, uvu_dir):
    tiny.create_image().save(tmp_path / "a.png")
    messages = build_messages("Q", "A")
    messages[1]["finish_reason"] = "stop"
    metadata = {"annotator": "Jane van der Berg", "created_at": "2024-01-02 10:00", "keywords": ["a"], "weight_kg": 4}
    rows = [{"image": "a.png", "messages": messages} | metadata] * 2
    file = write_jsonl(tmp_path / "rows.jsonl", [*rows, QA | {"late": 1}])
    expected = "Not read: annotator, created_at, keywords, weight_kg, finish_reason, late\n"
    assert main(["data", "check", str(file)]) == 0
    report = capsys.readouterr().out
    assert report.count(expected) == 1 and "Schema: chat (2 rows), question and answer (1 rows)" in report
    train("lora", model=uvu_dir, data=file, output_dir=tmp_path / "out", max_steps=1, **QUIET)
    assert capsys.readouterr().err.count(expected) == 1


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_split_column_filters_rows(tmp_path, suffix):
    rows = [
        {"question": str(index), "answer": "A", "Split": split} for index, split in enumerate(["train", "Test"] * 2)
    ]
    dataset, file = datasets.Dataset.from_list(rows), tmp_path / f"rows.{suffix}"
    getattr(dataset, f"to_{suffix.removesuffix('l')}")(file)
    assert format_source(file) == ["u:0 | a:A", "u:2 | a:A"]
    assert format_source(file, ["test"]) == format_source(file, HELD_OUT_SPLITS) == ["u:1 | a:A", "u:3 | a:A"]
    assert len(format_source(file, columns=["ignore=split"])) == 4
    assert sorted(row["question"] for _, row in open_stream(file).iterate_shuffled(0)) == ["0", "2"]
    with pytest.raises(MissingSplitError, match=r"\['train', 'test'\], and no tset"):
        open_rows(file, ["tset"])


def test_missing_or_empty_split_is_refused(tmp_path):
    with pytest.raises(MissingSplitError, match="has no splits"):
        open_rows(write_jsonl(tmp_path / "data/rows.jsonl", [QA]), ["test"])
    with pytest.raises(InputError, match=r"line 2: The column 'split' is empty"):
        open_rows(write_jsonl(tmp_path / "mixed.jsonl", [QA | {"split": "train"}, QA]))


def test_commands_obey_split_column(tmp_path, uvu_dir, capsys):
    file = write_jsonl(tmp_path / "rows.jsonl", [QA | {"split": split} for split in ["train"] * 3 + ["test"] * 2])
    assert evaluate_data(uvu_dir, file, tmp_path / "scores", split="test", max_new_tokens=1)["rows"] == 2
    train("lora", model=uvu_dir, data=file, eval_data=file, output_dir=tmp_path / "out", max_steps=1, **QUIET)
    assert "Data: 3 rows" in capsys.readouterr().err


def test_jsonl_shards_are_concatenated_by_split(tmp_path):
    for name in ("train-0", "train-1", "test-0"):
        write_jsonl(tmp_path / f"data/{name}.jsonl", [{"question": name, "answer": "A"}])
    assert format_source(tmp_path) == ["u:train-0 | a:A", "u:train-1 | a:A"]
    tiny.create_image().save(tmp_path / "a.png")
    assert format_source(tmp_path, ["test"]) == ["u:test-0 | a:A"]


def test_unquoted_tsv_keeps_quotes(tmp_path):
    (file := tmp_path / "rows.tsv").write_text('question\tanswer\nQ\t"STOP" in red\nR\t"GO"\n')
    assert format_source(file) == ['u:Q | a:"STOP" in red', 'u:R | a:"GO"']


@pytest.mark.parametrize("open_source", [open_rows, open_stream])
def test_tar_samples_are_read_independently(tmp_path, open_source):
    members = {}
    for index in range(12):
        fields = {"question": f"{index:02}", "answer": 2.5 if index == 10 else index}
        members[f"{index}.json"] = json.dumps(fields | ({"system": "S"} if index == 10 else {})).encode()
        members[f"{index}.{'png' if index == 11 else 'jpg'}"] = encode_image(tiny.create_image())
    write_tar(tmp_path / "0.tar", members)
    expected = {f"u:[bytes]{index:02} | a:{index}" for index in (*range(10), 11)} | {"s:S | u:[bytes]10 | a:2.5"}
    for source in (tmp_path, tmp_path / "0.tar"):
        assert {format_row(row) for _, row in islice(open_source(source).iterate_shuffled(0), 99)} == expected


def test_multi_page_tiff_is_refused(tmp_path):
    first, *others = tiny.create_frames(3)
    (file := tmp_path / "a.tif").write_bytes(encode_image(first, "tiff", save_all=True, append_images=others))
    for image in (str(file), file.read_bytes()):
        with pytest.raises(InputError, match="has 3 pages"):
            format_row(QA | {"image": image})
    assert format_row(QA | {"image": encode_image(first, "tiff")}) == "u:[bytes]Q | a:A"


@pytest.mark.parametrize("is_in_part", [False, True])
def test_fps_sets_timestamps_of_sampled_frames(stock_dir, is_in_part):
    frames = [Image.new("RGB", (64, 64))] * 9
    row = QA | {"video": frames, "fps": "4"}
    if is_in_part:
        row = {"messages": build_messages([{"type": "video", "video": frames, "fps": 4}], "A")}
    reader = RowReader(load_processor(stock_dir("qwen3_vl")), num_frames=3)
    conversation = reader.decode_media(reader.decode_videos(to_conversation({"messages": to_conversation(row)})))
    assert [frame.info["seconds"] for frame in conversation[0]["content"][0]["video"]] == [0, 1, 2]


def test_prompt_is_default_question_or_suffix():
    assert format_row({"image": "a.png", "answer": "A"}, prompt="P") == "u:[a.png]P | a:A"
    assert format_row({"image": "a.png", "caption": "A"}, prompt="P") == "u:[a.png]P | a:A"
    assert format_row(QA, prompt="P") == "u:Q\nP | a:A"
    with pytest.raises(InputError, match="Add --prompt"):
        format_row({"image": "a.png", "answer": "A"})


def test_json_answer_stays_structured():
    example = RowParser().parse({"image": "a.png", "answer": {"total": 7}})
    assert example.annotation == JsonRecord({"total": 7})
    assert format_conversation(example.prompt) == "u:[a.png]" + EXTRACTION_PROMPT.format(media_type="image")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": build_messages("Q"), "chosen": build_messages("", "A")[1:], "rejected": build_messages("", "B")[1:]},
        {"chosen": build_messages("Q", "A"), "rejected": build_messages("Q", "B")},
        {"prompt": "Q", "chosen": build_messages("Q", "A"), "rejected": build_messages("Q", "B")},
        {"conversations": build_llava_messages("Q"), "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
        {"messages": build_messages("Q", "A"), "rejected_response": "B"},
    ],
)
def test_preference_layouts_give_equal_examples(row):
    example = RowParser().parse(row | {"image": "a.png", "system": "S"})
    actual = map(format_conversation, (example.prompt, example.completion, example.annotation.rejected))
    assert list(actual) == ["s:S | u:[a.png]Q", "a:A", "a:B"]


def test_sft_reports_preference_rows_and_refuses_prompt_only_rows(tmp_path, uvu_dir, capsys):
    pairs = write_jsonl(
        tmp_path / "pairs.jsonl", [{"prompt": f"Q{n}", "chosen": "A", "rejected": "B"} for n in range(4)]
    )
    train("lora", model=uvu_dir, data=pairs, output_dir=tmp_path / "a", max_steps=1, eval_fraction=0.25, **QUIET)
    assert "use only the chosen answer" in capsys.readouterr().err
    assert format_conversation(read_examples(tmp_path / "a/held_out.jsonl")[0].annotation.rejected) == "a:B"
    assert RowParser().parse({"prompt": "Q"}, needs_answer=False).completion == []
    with pytest.raises(InputError, match="prompt-only"):
        train("lora", model=uvu_dir, data=[{"prompt": "Q"}], output_dir=tmp_path / "b", **QUIET)


def test_cache_key_includes_read_options_and_keeps_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(screening, "_MIN_ROWS_TO_CACHE", 1)
    monkeypatch.setattr(checked_rows, "cached_assets_path", lambda *_: tmp_path)
    rows = [{"question": "Q", "answer": "A", "other": "B B", "image": None, "split": "train"}]
    file = write_jsonl(tmp_path / "rows.jsonl", [*rows, rows[0] | {"question": "Q Q Q Q Q", "split": "test"}])

    def validate_file(split="train", **options):
        source = open_rows(file, [split], options=ReadOptions(**options))
        sizes, summary = RowValidator(RowReader(None)).validate_source(source)
        return sizes[0].tokens, summary.describe(source)[-1]

    assert validate_file() == validate_file() == (2, "Not read: other")
    assert validate_file(columns=["answer=other"]) == (3, "Not read: answer")
    assert (validate_file(prompt="P P")[0], validate_file("test")[0]) == (4, 6)


@pytest.mark.parametrize("seed", range(5))
def test_rows_round_trip_through_every_format(tmp_path, seed):
    rng = random.Random(seed)
    fragments = ["007", "2.50", "NA", "null", "[]", '["a", "b"]', '{"a": 1}', "2020-01-01", "Café", "猫", "😀", "=1"]
    fragments += ['"', "'", ",", ";", "|", "\t", "\n", "\\", " ", "[", "a.png", "Answer: B"]

    def generate_text():
        """A CSV reader skips the spaces after a delimiter, so no text starts with one."""
        return "".join(rng.choices(fragments, k=rng.randint(1, 4))).strip() or "x"

    rows, members, expected = [], {}, []
    for index in range(30):
        content = encode_image(tiny.create_image(16, 16, index))
        (tmp_path / f"{index}.png").write_bytes(content)
        fields = {"question": generate_text(), "answer": generate_text(), "system": rng.choice([None, "Be brief."])}
        rows.append({"image": f"{index}.png"} | fields)
        members |= {f"{index}.png": content, f"{index}.json": json.dumps(fields).encode()}
        expected.append([content, *filter(None, [fields["system"]]), fields["question"], fields["answer"]])
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])
    write_jsonl(tmp_path / "rows.jsonl", rows)
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    write_tar(tmp_path / "rows.tar", members)
    for suffix in ("jsonl", "csv", "parquet", "tar"):
        actual = []
        for example in read_examples(tmp_path / f"rows.{suffix}"):
            parts = [part for message in example.messages for part in message["content"]]
            (image,) = (part["image"] for part in parts if "image" in part)
            actual.append(
                [image if suffix == "tar" else image.read_bytes(), *(p["text"] for p in parts if "text" in p)]
            )
        assert actual == expected, suffix
