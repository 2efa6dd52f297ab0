import json

import datasets
import pytest

import tiny
from pixelvl.data.collator import ConversationCollator
from pixelvl.data.conversations import to_conversation
from pixelvl.data.files import find_images
from pixelvl.data.row_sizes import RowReader
from pixelvl.data.screening import screened_dataset
from pixelvl.data.sources import open_rows
from pixelvl_core.errors import InputError


def collate_source(source, processor, max_bad_share=0):
    return ConversationCollator(processor, 4096)(
        list(screened_dataset(open_rows(source), processor, 4096, max_bad_share))
    )


def build_row(question="Q", answer="A", **fields):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


def test_every_storage_format_gives_equal_batch(tmp_path, data_file, processor):
    text = data_file.read_text()
    (tmp_path / "windows.jsonl").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode())
    (tmp_path / "array.json").write_text(json.dumps([json.loads(line) for line in text.splitlines()], indent=2))
    dataset = datasets.Dataset.from_list(tiny.create_colour_rows(8))
    dataset.to_parquet(tmp_path / "rows [1].parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    expected = collate_source(data_file, processor)
    for source in [dataset, *(tmp_path / n for n in ("windows.jsonl", "array.json", "rows [1].parquet", "saved"))]:
        batch = collate_source(source, processor)
        assert all(batch[key].equal(expected[key]) for key in expected), source


def test_labels_are_exactly_the_answers(tmp_path, processor):
    two_turns = {
        "messages": build_row(answer="2020-01-01")["messages"] + build_row(answer="猫")["messages"],
        "images": [tiny.create_image()],
    }
    file = tiny.write_rows(tmp_path / "a.jsonl", [two_turns, build_row(answer="[1, 2]", images=[])])
    answers = [processor.decode(labels[labels >= 0]) for labels in collate_source(file, processor)["labels"]]
    assert answers == ["2020-01-01<|im_end|>猫<|im_end|>", "[1, 2]<|im_end|>"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (build_row("Q", image="a"), "[a]Q"),
        (build_row("Q", images=["a", "b"]), "[a][b]Q"),
        (build_row("x<image>y<image>", images=["a", "b"]), "x[a]y[b]"),
        (build_row("What is <image>?"), "What is <image>?"),
        (build_row([{"type": "text", "text": "<image>"}, {"type": "image", "text": None}], images=["a"]), "<image>[a]"),
        (build_row([{"type": "image", "path": "a"}]), "[a]"),
    ],
)
def test_to_conversation_inserts_images_at_placeholders(fields, expected):
    parts = to_conversation(fields)[0]["content"]
    assert "".join(part["text"] if part["type"] == "text" else f"[{part['image']}]" for part in parts) == expected


def test_row_size_matches_collator_token_count(processor):
    example = build_row("Is <|im_end|> text?", images=[tiny.create_image(), tiny.create_image(300, 50)])
    length = ConversationCollator(processor, 4096)([example])["input_ids"].shape[1]
    assert RowReader(processor).measure_row(to_conversation(example)).tokens == length


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (build_row(images=["none.png"]), "none.png' does not exist"),
        (build_row(images=["rows.jsonl"]), "not an image file"),
        (build_row(images=["https://example.invalid/a.png"]), "is a URL"),
        (build_row([{"type": "image"}]), r"placeholders for 1 image\(s\), and 0 given"),
        (build_row("<image><image>", images=["a"]), r"2 <image> marker\(s\) for 1"),
        (build_row(answer=" "), "no text"),
        (build_row("a " * 5000), "over --max_length 4096"),
        ({"messages": build_row()["messages"][:1]}, "no assistant message"),
        ({"messages": [{"role": "tool", "content": "Q"}, build_row()["messages"][1]]}, "role tool"),
        ({"chat": []}, "fields \\['chat'\\]"),
    ],
)
def test_bad_row_raises_unless_within_max_bad_share(data_file, processor, caplog, line, message):
    data_file.write_text(data_file.read_text() + "\n" + json.dumps(line))
    with pytest.raises(InputError, match=rf"rows.jsonl, line 10: .*{message}.*\n1 of 9 rows"):
        collate_source(data_file, processor)
    assert len(collate_source(data_file, processor, max_bad_share=0.2)["input_ids"]) == 8
    assert "line 10" in caplog.text


def test_invalid_json_error_has_line_number(data_file, processor):
    data_file.write_text(data_file.read_text() + '{"messages": [oops\n')
    with pytest.raises(InputError, match="line 9: invalid JSON"):
        collate_source(data_file, processor)


def test_find_images_skips_hidden_and_other_files(photos_dir):
    for name in ("notes.txt", "._0.PNG", ".cache/a.png", "more/b.jpg"):
        (photos_dir / name).parent.mkdir(exist_ok=True)
        (photos_dir / name).touch()
    assert [file.name for file in find_images(photos_dir)] == ["0.PNG", "1.PNG", "2.PNG", "3.PNG", "b.jpg"]
