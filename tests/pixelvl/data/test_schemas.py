import csv
import http.server
import json
import threading
from functools import partial

import datasets
import pytest

import tiny
from pixelvl.cli.main import main
from pixelvl.data.collator import ConversationCollator
from pixelvl.data.conversations import to_conversation
from pixelvl.data.media import MediaFinder
from pixelvl.data.row_sizes import RowReader
from pixelvl.data.sources import open_rows
from pixelvl.loading import load_processor
from pixelvl_core.errors import InputError
from row_formatting import build_llava_messages, build_messages, format_row, format_source

URL_PART = {"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "completion": "A", "image": "a.png"}, "u:[a.png]Q | a:A"),
        (
            {"prompt": build_messages("Q", "A", "R"), "completion": build_messages("", "B")[1:]},
            "u:Q | ~a:A | u:R | a:B",
        ),
        ({"conversations": build_llava_messages("<image>\nQ", "A"), "image": "a.png", "id": 1}, "u:[a.png]Q | a:A"),
        ({"conversations": build_llava_messages("Q\n<image>", "A"), "image": ["a.png"]}, "u:Q[a.png] | a:A"),
        ({"conversations": build_llava_messages("<image>\nQ", "A"), "video": "a.mp4"}, "u:[a.mp4]Q | a:A"),
        ({"conversations": build_llava_messages("Q", "A"), "system": "S", "image": None}, "s:S | u:Q | a:A"),
        (
            {
                "messages": build_messages("x<video>y<image>", "A", "<image>", "B"),
                "images": ["a", "b"],
                "videos": ["c.mp4"],
            },
            "u:x[c.mp4]y[a] | a:A | u:[b] | a:B",
        ),
        ({"messages": build_messages("Q", "A"), "video": ["1.jpg", "2.jpg"]}, "u:[[1.jpg][2.jpg]]Q | a:A"),
        ({"query": "R<image>", "response": 3, "history": [["Q", "A"]], "images": ["a"]}, "u:Q | a:A | u:R[a] | a:3"),
        ({"instruction": "Q", "input": "I", "output": "A"}, "u:Q\nI | a:A"),
        ({"messages": build_messages([{"type": "text", "text": "Q"}, URL_PART], "A")}, "u:Q[a.png] | a:A"),
        ({"messages": build_messages([{"type": "input_image", "image_url": "a.png"}], "A")}, "u:[a.png] | a:A"),
        (
            {
                "messages": [
                    *build_messages("Q"),
                    {"role": "assistant", "content": "A", "weight": 0},
                    *build_messages("R", "B"),
                ]
            },
            "u:Q | ~a:A | u:R | a:B",
        ),
        ({"texts": [{"user": "Q", "assistant": "A", "source": "x"}] * 2, "images": ["a"]}, "u:[a]Q | a:A | u:Q | a:A"),
        ({"Question": "Q", "Answer": "A", **{n: {"bytes": None, "path": n} for n in "ab"}}, "u:[a][b]Q | a:A"),
        ({"file_name": "a.png", "text": "A"}, "u:[a.png]Describe the image. | a:A"),
        ({"file_name": "a.MP4", "captions": ["A", "B"]}, "u:[a.MP4]Describe the video. | a:A"),
        ({"photo": {"bytes": None, "path": "a.png"}, "question": "Q", "answer": "A"}, "u:[a.png]Q | a:A"),
    ],
)
def test_to_conversation_is_idempotent_for_every_schema(row, expected):
    assert format_row(row) == expected == format_row({"messages": to_conversation(row)})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": build_llava_messages("<image>\nQ", "A")}, "1 <image> marker"),
        ({"messages": build_messages("<video><video>", "A"), "videos": ["a.mp4"]}, "2 <video> marker"),
        ({"messages": build_messages("Q", "A"), "audios": ["a.wav"]}, "audio"),
        ({"text": "A"}, "no image or video"),
        ({"query": "Q", "response": "A", "history": ["Q"]}, "history"),
        ({"prompt": build_messages("Q", "A"), "completion": []}, "'completion' is empty"),
        ({"question": "Q", "answer": "A", "images": [None]}, "Cannot read the image None"),
        ({"question": "Q", "answer": float("nan")}, "'answer' is empty"),
        ({"question": "Q \ud83d", "answer": "A"}, "unpaired surrogate"),
        ({"messages": [*build_messages("Q"), {"role": "assistant", "content": "A", "tool_calls": [{}]}]}, "tool calls"),
        ([1], "is a list"),
    ],
)
def test_malformed_row_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        to_conversation(row)


def test_context_turns_get_no_labels(processor):
    row = {"prompt": build_messages("Q", "A", "R"), "completion": build_messages("", "B", "S", "C")[1:]}
    labels = ConversationCollator(processor, 99)([row])["labels"]
    assert processor.decode(labels[labels >= 0]) == "B<|im_end|>C<|im_end|>"


def test_captions_are_equal_in_every_storage_format(tmp_path):
    captions = {"a b.png": '007, "so"\nit goes', "猫.png": "2020-01-01", "c.png": "NA"}
    for directory in ("sidecar", "jsonl", "csv/train"):
        (tmp_path / directory).mkdir(parents=True)
        for name, caption in captions.items():
            tiny.create_image().save(tmp_path / directory / name)
            (tmp_path / "sidecar" / name).with_suffix(".txt").write_text(f"\ufeff{caption}\r\n")
    lines = [json.dumps({"file_name": name, "text": caption}) for name, caption in captions.items()]
    (tmp_path / "jsonl/metadata.jsonl").write_text("\n".join(lines))
    with (tmp_path / "csv/train/metadata.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("File_Name", " caption"), (), *captions.items(), ("", "")])
    for source, directory in {"sidecar": "sidecar", "jsonl": "jsonl", "csv": "csv/train"}.items():
        expected = {
            f"u:[{tmp_path / directory / name}]Describe the image. | a:{text}" for name, text in captions.items()
        }
        assert set(format_source(tmp_path / source)) == expected


def test_split_directories_are_read_separately(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
        tiny.create_image().save(tmp_path / split / "a.png")
        (tmp_path / split / "a.txt").write_text(split)
    assert [row["caption"] for splits in (["train"], ["val"]) for row in open_rows(tmp_path, splits).rows] == [
        "train",
        "val",
    ]
    with pytest.raises(InputError, match="no test"):
        open_rows(tmp_path, ["test"])


def test_pandas_csv_list_cells_are_parsed(tmp_path):
    datasets.Dataset.from_list([{"messages": build_messages("Q", "A"), "images": ["a", "b"]}]).to_pandas().map(
        list
    ).to_csv(tmp_path / "rows.csv")
    assert format_source(tmp_path / "rows.csv") == [f"u:[{tmp_path}/a][{tmp_path}/b]Q | a:A"]


def test_subset_suffix_selects_configuration(tmp_path):
    for name in ("first", "second"):
        datasets.Dataset.from_list([{"question": name, "answer": "A"}]).to_parquet(tmp_path / name / "train.parquet")
    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in ("first", "second")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert format_source(f"{tmp_path}:second") == ["u:second | a:A"]


def test_coco_gives_captions_and_boxes(tmp_path):
    (tmp_path / "annotations").mkdir()
    (tmp_path / "train2017").mkdir()
    (image := tmp_path / "train2017" / "a.jpg").touch()
    entries = [{"caption": "A cat. "}, {"bbox": [50, 10, 160, 40], "category_id": 5}, {"bbox": [0] * 4, "iscrowd": 1}]
    document = {"images": [{"id": 7, "file_name": "a.jpg", "width": 200, "height": 100}]}
    document |= {
        "categories": [{"id": 5, "name": "cat"}],
        "annotations": [{"image_id": 7, **entry} for entry in entries],
    }
    (file := tmp_path / "annotations" / "all_train2017.json").write_text(json.dumps(document))
    caption, boxes = format_source(file)
    assert caption == f"u:[{image}]Describe the image. | a:A cat."
    assert "Find every cat." in boxes and boxes.endswith("a:[0.250, 0.100, 1.000, 0.500]")


def test_relative_paths_resolve_in_media_root_and_source_directories(tmp_path):
    for name in ("data/a.png", "data/images/x/b.png", "data/videos/c.mp4", "root/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    row = {"messages": build_messages("Q", "A"), "images": ["a.png", "x\\b.png", "d.png"], "video": "c.mp4"}
    (tmp_path / "data/rows.json").write_text(json.dumps(row, indent=2))
    (actual,) = format_source(tmp_path / "data/rows.json", media_root=str(tmp_path / "root"))
    assert (
        actual.replace(f"{tmp_path}/", "")
        == "u:[data/a.png][data/images/x/b.png][root/d.png][data/videos/c.mp4]Q | a:A"
    )


def test_url_needs_allow_urls_and_is_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("pixelvl.data.media.cached_assets_path", lambda *names: tmp_path)
    tiny.create_image().save(tmp_path / "a.png")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        url, finder = f"http://127.0.0.1:{server.server_port}/a.png", MediaFinder(allow_urls=True)
        with pytest.raises(InputError, match="--allow_urls"):
            MediaFinder().locate(url)
        assert finder.locate(url).read_bytes() == finder.locate(url).read_bytes() == (tmp_path / "a.png").read_bytes()
        assert requests == ["/a.png"]
        with pytest.raises(InputError, match="404"):
            finder.locate(url + "x")
        server.shutdown()


@pytest.mark.parametrize("directory", ["uvu_dir", "haplo_dir", "warm_dir"])
def test_video_row_size_matches_collator(tmp_path, request, directory):
    processor = load_processor(request.getfixturevalue(directory))
    row = {
        "messages": build_messages("Q", "A"),
        "images": [tiny.create_image()],
        "videos": [tiny.write_video(tmp_path / "a.mp4", 25)],
    }
    batch = ConversationCollator(processor, None, num_frames=20)([row])
    assert RowReader(processor, 20).measure_row(to_conversation(row))[:3] == (batch["input_ids"].shape[1], 1, 1)
    assert (batch["video_grid_thw"][0, 0] if "video_grid_thw" in batch else len(batch["image_grid_thw"]) - 1) == 20


def test_data_check_reports_counts_labels_and_bad_rows(capsys, data_file, uvu_dir):
    assert main(["data", "check", str(data_file)]) == 0
    assert "assistant: [[red]]" in capsys.readouterr().out
    bad = [
        "",
        "{oops",
        json.dumps({"image": "none\x1b.png", "caption": "A"}),
        json.dumps({"messages": build_messages("Q", "A")}),
    ]
    data_file.write_text(data_file.read_text() + "\n".join(bad))
    assert main(["data", "check", str(data_file), "--model", str(uvu_dir)]) == 1
    report = capsys.readouterr().out
    assert "11 rows, 9 usable, 2 bad" in report and "Text only: 1. One image: 8." in report
    assert "assistant\n[[red<|im_end|>]]" in report and "<image>x" in report
    assert "line 10: invalid JSON" in report and "line 11: Image" in report and "\x1b" not in report
