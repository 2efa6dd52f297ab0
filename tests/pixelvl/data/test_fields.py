"""Field names, markers and file dialects."""

import base64
import io
import json
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pytest

import tiny
from pixelvl.cli.main import main
from pixelvl.data.collator import ConversationCollator
from pixelvl.loading import load_processor
from pixelvl.training import train
from pixelvl_core.errors import InputError
from row_formatting import build_llava_messages, build_messages, format_row, format_source, write_tar
from runs import QUIET

tiny.create_image(100, 50).save(_saved := io.BytesIO(), "png")
PNG, QA = _saved.getvalue(), {"question": "Q", "answer": "A"}
EMBEDDED = {"bytes": PNG, "path": None}
PETS = "\nA. cat\nB. dog\nAnswer with the letter."
BENCHMARKS = {
    "ChartQA": ({"imgname": "a.png", "query": "Q", "label": "14"}, "u:[a.png]Q | a:14"),
    "ChartQA on the Hub": (
        {"image": EMBEDDED, "query": "Q", "label": ["14"], "human_or_machine": 0},
        "u:[bytes]Q | a:14",
    ),
    "DocVQA": (
        {"questionId": 1, "question": "Q", "question_types": ["table"], "image": "a.png", "docId": 2}
        | {"ucsf_document_id": "x", "ucsf_document_page_no": "1", "answers": ["A", "a"], "data_split": "val"},
        "u:[a.png]Q | a:A",
    ),
    "TextVQA": (
        {"image_id": "0f", "question_id": 1, "question": "Q", "question_tokens": ["q"], "image": EMBEDDED}
        | {"image_width": 9, "image_height": 9, "flickr_original_url": "https://example.org/a.jpg"}
        | {"answers": ["x", "A", "A"], "image_classes": ["Cat"], "set_name": "val", "ocr_tokens": ["A"]},
        "u:[bytes]Q | a:A",
    ),
    "MMMU": (
        {"id": "v_1", "question": "<image 2> or <image 1>?", "options": "['cat', 'dog']", "explanation": "It barks."}
        | {"image_1": "a.png", "image_2": "b.png", "image_3": None, "img_type": "['Photographs']", "answer": "B"}
        | {"topic_difficulty": "Easy", "question_type": "multiple-choice", "subfield": "Pets"},
        f"u:[b.png] or [a.png]?{PETS} | a:B",
    ),
    "MathVista": (
        {"pid": "1", "question": "Which?", "image": "images/1.jpg", "decoded_image": EMBEDDED, "choices": ["1", "2"]}
        | {"unit": None, "precision": None, "answer": "1", "question_type": "multi_choice", "answer_type": "text"}
        | {"metadata": {"split": "testmini"}, "query": "Question: Which?\nChoices:\n(A) 1\n(B) 2"},
        "u:[bytes]Question: Which?\nChoices:\n(A) 1\n(B) 2 | a:A",
    ),
    "HallusionBench": (
        {"category": "VD", "subcategory": "x", "visual_input": "1", "set_id": "0", "figure_id": "0", "sample_note": "x"}
        | {
            "question_id": "0",
            "question": "Q",
            "gt_answer_details": "It is so.",
            "gt_answer": "1",
            "filename": "./a.png",
        },
        "u:[a.png]Q | a:Yes",
    ),
    "VLMEvalKit": (
        {"index": "1", "question": "Q", "hint": "", "A": "cat", "B": "dog", "C": "", "answer": "B", "category": "x"}
        | {"image": base64.b64encode(PNG).decode(), "l2-category": "y", "split": "dev"},
        f"u:[bytes]Q{PETS} | a:B",
    ),
    "ms-swift": (
        {"messages": build_messages("<image>Find <ref-object>", "<bbox>"), "images": [EMBEDDED]}
        | {"objects": {"ref": ["a dog"], "bbox": [[10, 10, 50, 50]]}},
        "u:[bytes]Find a dog | a:[0.100, 0.200, 0.500, 1.000]",
    ),
    "InternVL": (
        {"id": 0, "image": ["a.png", "b.png"], "width_list": [1, 2], "height_list": [1, 2]}
        | {"conversations": build_llava_messages("Image-1: <image>\nImage-2: <image>\nQ", "A")},
        "u:Image-1: [a.png]Image-2: [b.png]Q | a:A",
    ),
    "Qwen-VL": (
        {"conversations": build_messages("Picture 1: <img>a.jpg</img>\nQ", "A", keys=("from", "value"))},
        "u:Picture 1: [a.jpg]Q | a:A",
    ),
    "LLaMA-Factory": (
        {
            "messages": build_messages(
                [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "Q"}],
                [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}],
            )
        },
        "u:[a.png]Q | a:{R}A",
    ),
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_published_dataset_parses_without_columns(name):
    assert format_row(BENCHMARKS[name][0]) == BENCHMARKS[name][1]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (QA | {"image_bytes": PNG}, "u:[bytes]Q | a:A"),
        (QA | {"image_id": 7}, "u:[7]Q | a:A"),
        (QA | {"image": "a.png", "image2": "b.png"}, "u:[a.png][b.png]Q | a:A"),
        ({"question": "Q", "option_a": "cat", "option_b": "dog", "answer": "B"}, f"u:Q{PETS} | a:B"),
        ({"question": "Q", "options": "['cat' 'dog']", "answer": "dog"}, f"u:Q{PETS} | a:B"),
        ({"question": "Q <image1>", "answer": "A", "image": "a.png"}, "u:Q [a.png] | a:A"),
        ({"question": "Q<|vision_start|><|image_pad|><|vision_end|>", "answer": "A", "image": "a"}, "u:Q[a] | a:A"),
        ({"question": "![](a.png) Q", "answer": "A"}, "u:[a.png] Q | a:A"),
        *(
            ({"question": f"{marker}Q", "answer": "A", "image": "a"}, "u:[a]Q | a:A")
            for marker in (
                "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>",
                "<|begin_of_image|><|image|><|end_of_image|>",
                "<im_start><image><im_end>",
                "<img><image></img>",
                "<__media__>",
                "[IMG1]",
            )
        ),
        (QA | {"system_prompt": "S", "rationale": "R"}, "s:S | u:Q | a:{R}A"),
        *(
            ({"messages": build_messages([{"type": "image", "image": "a.png"}], "A")} | extra_fields, "u:[a.png] | a:A")
            for extra_fields in (
                {"image_width": 9},
                {"image_id": 7},
                {"image": "a.png"},
                {"meta": {"path": "old/a.png"}},
            )
        ),
        ({"question": "[Image 1]: <image>", "answer": "A", "image": "a"}, "u:[Image 1]: [a] | a:A"),
        (QA | {"systemPrompt": "S", "has_image": False, "kto_tag": True}, "s:S | u:Q | a:A"),
    ],
)
def test_standard_field_names_and_markers_are_read(row, expected):
    assert format_row(row) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (QA | {"scan": "a.png"}, "--columns ROLE=scan"),
        (QA | {"image": "a.png", "figure": "s3://bucket/b.jxl"}, "ignore=figure"),
        (QA | {"image": "s3://bucket/a"}, "is a URL, but not HTTP"),
        (QA | {"response": "B"}, "ignore=response"),
        ({"image": "a.png", "label": "cat", "bbox": [0, 0, 5, 5]}, "ignore=bbox"),
        (QA | {"image": "a.png", "mask": "b.png"}, "'mask' holds 'b.png'"),
        (QA | {"image": "a.png", "meta": [{"mask": "b.png"}]}, "ignore=meta"),
        (QA | {"image": "a.png", "source_image": "b.png"}, "ignore=source_image"),
        ({"messages": build_messages([{"type": "image", "image": "a.png"}], "A"), "image": "b.png"}, "and 1 given"),
        (QA | {"metadata": {"files": ["x", "a.png"]}}, "ignore=metadata"),
        (QA | {"kto_tag": False}, "ignore=kto_tag"),
        (QA | {"video": "a.mp4", "start_time": 1.5, "end_time": 3}, "ignore=start_time"),
        ({"messages": build_messages([{"type": "video", "video": "a.mp4", "video_end": 3}], "A")}, "ignore=video_end"),
        ({"messages": build_messages([{"type": "image", "image": "a.png", "url": "b.png"}], "A")}, "ignore=url"),
        (
            {"messages": [*build_messages("Q"), {"role": "assistant", "content": "A", "isMasked": True}]},
            "ignore=is_masked",
        ),
        ({"question": "<audio>a.wav</audio>Q", "answer": "A"}, "names the file 'a.wav'"),
        (QA | {"Answer": "B"}, "two fields named 'answer'"),
        ({"messages": build_messages("Find it.", "<bbox>"), "images": ["a.png"]}, "placeholder <bbox>"),
        *(({"question": "Q", "choices": [1, 2, 3, 4], "answer": answer}, "text or its index") for answer in (2, "2")),
    ],
)
def test_field_with_media_or_role_name_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        format_row(row)


@pytest.mark.parametrize(
    "text",
    [
        "question,answer\nQ,A\n",
        "question;answer\r\nQ;A\r\n",
        "sep=|\nquestion|answer\nQ|A\n",
        "My questions,\n\nquestion,answer\nQ,A\n,\n",
        ",question,answer\n0,Q,A\n",
    ],
)
def test_csv_dialects_give_equal_rows(tmp_path, text):
    (file := tmp_path / "rows.csv").write_text(text, newline="")
    assert format_source(file) == ["u:Q | a:A"]


def test_csv_in_code_fence_is_refused(tmp_path):
    (file := tmp_path / "rows.csv").write_text("```csv\nquestion,answer\nQ,A\n```\n")
    with pytest.raises(InputError, match="Markdown code fence"):
        format_source(file)


@pytest.mark.parametrize("mask", [{"train": False}, {"loss_scale": 0.0}, {"step_loss_mask": 0}, {"lossMask": 0}])
def test_masked_answer_gets_no_labels(processor, mask):
    messages = build_messages("Q", "Wrong", "Again", "Right")
    messages[1] |= mask
    labels = ConversationCollator(processor, None)([{"messages": messages}])["labels"]
    trained = processor.decode(labels[labels >= 0])
    assert "Right" in trained and "Wrong" not in trained


def test_ignore_matches_normalized_message_field(tmp_path):
    messages = [*build_messages("Q"), {"role": "assistant", "content": "A", "reviewScore": 3}]
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    assert format_source(file, columns=["ignore=reviewScore"]) == ["u:Q | a:A"]


def test_choice_letter_is_equal_in_every_format(tmp_path):
    features = {"label": datasets.ClassLabel(names=["cat", "dog"]), "question": datasets.Value("string")}
    datasets.Dataset.from_list([{"question": "Q", "label": 1}], datasets.Features(features)).to_parquet(
        tmp_path / "classes.parquet"
    )
    assert format_source(tmp_path / "classes.parquet") == ["u:Q | a:dog"]
    table = datasets.Dataset.from_list([{"question": "Q", "choices": ["cat", "dog"], "answer": 1}])
    for name, save in {"a.csv": table.to_csv, "a.jsonl": table.to_json, "a.parquet": table.to_parquet}.items():
        save(tmp_path / name)
    (tmp_path / "a.json").write_text(json.dumps({"q1": table[0]}))
    assert {format_source(file, columns=["image="])[0] for file in tmp_path.glob("a.*")} == {f"u:Q{PETS} | a:B"}


@pytest.mark.parametrize(
    ("answer", "text"),
    [(np.float32(0.1), "0.1"), (pd.Timestamp("2020-01-01"), "2020-01-01"), (Decimal("1.50"), "1.50")],
)
def test_typed_parquet_answer_equals_csv_text(tmp_path, answer, text):
    table = pd.DataFrame({"question": ["Q"], "answer": [answer]})
    table.to_csv(tmp_path / "a.csv"), table.to_parquet(tmp_path / "a.parquet")
    assert format_source(tmp_path / "a.parquet") == format_source(tmp_path / "a.csv") == [f"u:Q | a:{text}"]


def test_column_oriented_json_is_transposed(tmp_path):
    pd.DataFrame({"question": ["Q", "R"], "answer": ["A", "B"]}).to_json(tmp_path / "a.json")
    assert format_source(tmp_path / "a.json") == ["u:Q | a:A", "u:R | a:B"]


def test_webdataset_txt_member_is_caption(tmp_path):
    members = {"0.png": PNG, "0.txt": "\ufeffA cat.\r\n".encode(), "0.json": b'{"width": 100}'}
    assert format_source(write_tar(tmp_path / "0.tar", members)) == ["u:[bytes]Describe the image. | a:A cat."]


def test_truncated_tar_is_refused(tmp_path):
    members = {
        f"{number}.{kind}": content for number in range(8) for kind, content in (("png", PNG), ("txt", b"A cat."))
    }
    write_tar(tmp_path / "whole.tar", members)
    (tmp_path / "cut.tar").write_bytes((tmp_path / "whole.tar").read_bytes()[:600])
    with pytest.raises(InputError, match="copy it again"):
        format_source(tmp_path / "cut.tar")


def test_every_command_accepts_columns(tmp_path, capsys, uvu_dir):
    (tmp_path / "a.png").write_bytes(PNG)
    (file := tmp_path / "rows.csv").write_text("Bild,Frage,Antwort,Notiz\na.png,Was?,Rot,b.png\n")
    columns = ["image=Bild", "question=Frage", "answer=Antwort", "ignore=Notiz"]
    assert format_source(file, columns=columns) == [f"u:[{tmp_path}/a.png]Was? | a:Rot"]
    with pytest.raises(InputError, match="ignore=notiz"):
        train("sft", model=uvu_dir, data=file, output_dir=tmp_path / "a", columns=columns[:3], max_bad_share=1, **QUIET)
    for command in (
        ["data", "check", file],
        ["train", "sft", "--model", uvu_dir, "--data", file, "--out", tmp_path / "b"],
        ["eval", uvu_dir, "--data", file, "--out", tmp_path / "c"],
        ["predict", uvu_dir, "--data", file, "--out", tmp_path / "d.csv", "--max-new-tokens=2"],
        ["codebook", "fit", file, "--size=2", "--out", tmp_path / "e"],
        ["codebook", "report", tmp_path / "e", file, "--out", tmp_path / "f"],
    ):
        assert main([*map(str, command), "--columns", *columns]) == 0
    assert "Read: image=bild question=frage answer=antwort\nNot read: notiz" in capsys.readouterr().out
    assert main(["data", "check", str(file), "--columns", "answer=Antowrt"]) == 1
    assert "no such field. It has: bild" in capsys.readouterr().err


def test_data_check_groups_errors_and_truncates_values(tmp_path, capsys):
    lines = [json.dumps(QA | {"image": "a.png", "caption": f"{number} is a word. " * 5000}) for number in range(50)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join([*lines, "[" * 9999, '{"id": ' + "1" * 5000 + "}"]))
    assert main(["data", "check", str(file)]) == 1
    report = capsys.readouterr().out
    assert report.count("ignore=caption") == 1 and "(50 rows, such as line 2, line 3" in report
    assert "nested too deeply" in report and len(report) < 1500


def test_reasoning_is_trained_only_if_template_renders_it(stock_dir, processor):
    row = QA | {"reasoning": "Since it is."}
    labels = ConversationCollator(thinking := load_processor(stock_dir("qwen3_5")), None)([row])["labels"]
    assert "Since it is." in thinking.decode(labels[labels >= 0])
    with pytest.raises(InputError, match="ignore=reasoning"):
        ConversationCollator(processor, None)([row])
