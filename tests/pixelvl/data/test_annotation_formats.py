"""Exports of labelling tools. Every detection format describes the same box, whose fractions are worked by hand."""

import json

import pytest
from PIL import Image

from pixelvl.cli.main import main
from pixelvl.data.examples import DETECTION_PROMPT, ClassLabels, JsonRecord
from pixelvl.data.sources import ReadOptions, open_rows
from pixelvl.data.splits import HELD_OUT_SPLITS
from pixelvl.training import PixelSFTConfig
from pixelvl.training.training_data import open_sources
from pixelvl_core.errors import InputError
from row_formatting import format_conversation, format_row, format_source, read_examples

# In an image of 200 x 100, the box from (20, 20) to (100, 75).
EXPECTED_BOX = (0.1, 0.2, 0.5, 0.75)
YOLO_LINE = "1 0.3 0.475 0.4 0.55\n"
VOC_XML = """<annotation><filename>a.png</filename><size><width>{width}</width><height>100</height></size>
<object><name>dog</name><bndbox><xmin>20</xmin><ymin>20</ymin><xmax>100</xmax><ymax>75</ymax></bndbox></object>
</annotation>"""
REGION = {"x": 10, "y": 20, "width": 40, "height": 55, "rotation": 0, "rectanglelabels": ["dog"]}
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}],
    "categories": [{"id": 0, "name": "pets"}, {"id": 1, "name": "dog", "supercategory": "pets"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [20, 20, 80, 55]}],
}


def build_task(*results, **data):
    results = [{"from_name": name, "type": result_type, "value": value} for name, result_type, value in results]
    return {"id": 1, "data": {"image": "/data/upload/3/0a1b2c3d-a.png"} | data, "annotations": [{"result": results}]}


def write_files(root, files):
    """Return the path of the first file, or `root` if its name is ".". None stands for an image."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None and name != ".":
            Image.new("RGB", (200, 100)).save(root / name)
        elif content is not None:
            (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return root / next(iter(files))


DETECTION_EXPORTS = {
    "YOLO beside images": {".": None, "a.png": None, "a.txt": YOLO_LINE, "classes.txt": "cat\ndog\n"},
    "YOLO labels": {".": None, "images/a.png": None, "labels/a.txt": YOLO_LINE, "classes.txt": "cat\ndog\n"},
    "YOLO upper case": {".": None, "a.PNG": None, "a.TXT": YOLO_LINE, "classes.txt": "cat\r\ndog \r\n"},
    "YOLO polygon": {".": None, "a.png": None, "a.txt": "0 0.1 0.2 0.5 0.3 0.2 0.75", "obj.names": "dog"},
    "Ultralytics": {
        "data.yaml": "path: /elsewhere\ntrain: images/train\nval: images/val\nnames:\n  0: cat\n  1: dog\n",
        **{"images/train/a.png": None, "labels/train/a.txt": YOLO_LINE, "images/val/b.png": None},
    },
    "Roboflow YOLO": {
        ".": None,
        "data.yaml": "train: ../train/images\nval: ../valid/images\nnames: ['cat', 'dog']\n",
        **{"train/images/a.png": None, "train/labels/a.txt": YOLO_LINE, "valid/images/b.png": None},
    },
    "VOC": {
        ".": None,
        **{"JPEGImages/a.jpg": None, "SegmentationClass/a.png": None, "Annotations/a.xml": VOC_XML.format(width=200)},
        **{"ImageSets/Main/train.txt": "a\n", "JPEGImages/b.jpg": None, "Annotations/b.xml": "<annotation/>"},
    },
    "VOC without a size": {".": None, "a.png": None, "a.xml": VOC_XML.format(width=0)},
    "COCO": {".": None, "train/_annotations.coco.json": COCO, "train/a.png": None},
    "CSV": {"boxes.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,200,100,dog,20,20,100,75\n"},
    "CSV of sizes": {"boxes.csv": "image,label,x,y,width,height\na.png,dog,20,20,80,55\n", "a.png": None},
    "CSV of fractions": {"boxes.csv": "image,label,x1,y1,x2,y2\na.png,dog ,0.1,0.2,0.5,0.75\n"},
    "Label Studio": {"export.json": [build_task(("label", "rectanglelabels", REGION))], "images/a.png": None},
    "Label Studio JSON-MIN": {
        "export.json": [{"image": "a.png", "label": [REGION], "annotator": 1, "annotation_id": 1, "lead_time": 2.0}]
    },
}


@pytest.mark.parametrize("name", DETECTION_EXPORTS)
def test_detection_export_gives_labeled_box(tmp_path, name):
    (example,) = read_examples(write_files(tmp_path, DETECTION_EXPORTS[name]))
    ((label, box, _),) = example.annotation.objects
    assert label == "dog" and box == pytest.approx(EXPECTED_BOX)
    assert "[0.100, 0.200, 0.500, 0.750]" in format_conversation(example.completion)


def test_yolo_numbers_background_images_and_bad_lines(tmp_path):
    write_files(tmp_path, {"a.png": None, "a.txt": "0 0.3 0.475 0.4 0.55", "b.png": None, "b.txt": "", "c.png": None})
    prompt = f"u:[{tmp_path}/a.png]{DETECTION_PROMPT}"
    first, *background = format_source(tmp_path)
    assert first == prompt + ' | a:[{"label": "0", "box": [0.100, 0.200, 0.500, 0.750]}]'
    assert [text.rpartition(" | ")[2] for text in background] == ["a:[]", "a:[]"]
    write_files(tmp_path, {"b.txt": "A cat.", "c.txt": "A dog."})
    with pytest.raises(InputError, match=r"Line 1 of 'b\.txt' is not a YOLO label.*caption=txt"):
        format_source(tmp_path)
    assert format_source(tmp_path, columns=["caption=txt"])[0].endswith("a:0 0.3 0.475 0.4 0.55")


def test_box_table_groups_rows_by_image(tmp_path):
    lines = ["image,label,xmin,ymin,xmax,ymax", "a.png,dog,100,0,200,50", "b.png,,,,,", "a.png,cat,0,0,50,50"]
    file = write_files(tmp_path, {"boxes.csv": "\n".join(lines), "a.png": None, "b.png": None})
    first, second = read_examples(file)
    assert json.loads(first.completion[0]["content"][0]["text"]) == [
        {"label": "cat", "box": [0, 0, 0.25, 0.5]},
        {"label": "dog", "box": [0.5, 0, 1, 0.5]},
    ]
    assert second.annotation.objects == ()
    file.write_text("\n".join([*lines, "b.png,cat,50,0,20,50"]))
    with pytest.raises(InputError, match="inverted or outside"):
        read_examples(file)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({".": None, "cat/a.png": None, "train/b.png": None}, [ClassLabels(("cat",)), ClassLabels(("train",))]),
        ({".": None, "train/cat/a.png": None, "val/dog/b.png": None}, [ClassLabels(("cat",))]),
        ({"rows.csv": "image,label\na.png,007\n"}, [ClassLabels(("007",))]),
        ({"rows.jsonl": {"image": "a.png", "labels": ["cat", "sofa"]}}, [ClassLabels(("cat", "sofa"), True)]),
        ({".": None, "_classes.csv": "filename, cat, dog\na.png, 0, 1\n"}, [ClassLabels(("dog",), True)]),
        ({"export.json": [build_task(("choice", "choices", {"choices": ["cat"]}))]}, [ClassLabels(("cat",))]),
        (
            {"export.json": [build_task(("shop", "textarea", {"text": ["Café"]}), ("total", "number", {"number": 7}))]},
            [JsonRecord({"shop": "Café", "total": 7})],
        ),
        (
            {".": None, "metadata.jsonl": {"file_name": "a.png", "ground_truth": '{"gt_parse": {"total": "7"}}'}},
            [JsonRecord({"total": "7"})],
        ),
    ],
)
def test_export_gives_classes_or_record(tmp_path, files, expected):
    assert [example.annotation for example in read_examples(write_files(tmp_path, files))] == expected


def test_text_exports_give_question_and_answer(tmp_path):
    assert format_row({"image": "a.png", "prefix": "<JSON>", "suffix": '{"a":1}'}) == 'u:[a.png]<JSON> | a:{"a":1}'
    parses = [{"question": "Who?", "answer": answer} for answer in ("Bob", "Robert")]
    assert (
        format_row({"file_name": "a.png", "ground_truth": json.dumps({"gt_parses": parses})}) == "u:[a.png]Who? | a:Bob"
    )
    tasks = [build_task(("answer", "textarea", {"text": ["Bob"]}), question="Who?")]
    file = write_files(tmp_path, {"export.json": tasks, "a.png": None})
    assert format_source(file) == [f"u:[{tmp_path}/a.png]Who? | a:Bob"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (build_task(("label", "rectanglelabels", REGION | {"rotation": 30})), "rotated by 30"),
        (build_task(("label", "rectanglelabels", REGION | {"rectanglelabels": ["dog\0"]})), "control character"),
        (build_task(("mask", "brushlabels", {})), "ignore=mask"),
        (build_task(("label", "rectanglelabels", REGION), ("kind", "choices", {"choices": ["x"]})), "ignore=kind"),
    ],
)
def test_unsupported_label_studio_result_is_refused(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        read_examples(write_files(tmp_path, {"export.json": [task]}))


def test_class_directories_have_splits_and_are_unlabelled_for_pixel_supervision(tmp_path):
    write_files(tmp_path, {"train/cat/a.png": None, "train/dog/b.png": None, "val/dog/c.png": None})
    held_out = open_rows(tmp_path, HELD_OUT_SPLITS)
    assert (list(held_out.rows), held_out.classes) == ([{"image": "dog/c.png", "label": "dog"}], ("cat", "dog"))
    (rows,) = open_sources([tmp_path], PixelSFTConfig(str(tmp_path / "out"), pixel_supervision=True, use_cpu=True))
    assert list(rows.rows) == [{"image": "cat/a.png"}, {"image": "dog/b.png"}]
    assert rows.rows == open_rows(tmp_path, options=ReadOptions(use_annotations=False)).rows


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (DETECTION_EXPORTS["YOLO labels"], []),
        ({".": None, "cat/a.png": None, "dog/b.png": None}, []),
        ({"rows.jsonl": {"image": "a.png", "answer": {"total": 7}}, "a.png": None}, []),
        ({"rows.csv": "image,answer\na.png,red\n", "a.png": None}, ["--prompt", "Colour?"]),
    ],
)
def test_commands_accept_rows_without_questions(tmp_path, uvu_dir, files, options):
    source = write_files(tmp_path / "data", files)
    for command in (
        ["data", "check", source, "--model", uvu_dir],
        ["train", "lora", "--model", uvu_dir, "--data", source, "--max_steps", 1, "--out", tmp_path / "adapter"],
        ["eval", tmp_path / "adapter", "--data", source, "--max-new-tokens=2", "--out", tmp_path / "scores"],
        ["predict", tmp_path / "adapter", "--data", source, "--max-new-tokens=2", "--out", tmp_path / "out.csv"],
    ):
        assert main([*map(str, command), *options]) == 0
    sample = json.loads((tmp_path / "scores/samples.jsonl").read_text().splitlines()[0])
    example = read_examples(source, prompt=options[1] if options else None)[0]
    assert f"]{sample['question']} | a:{sample['reference']}" in format_conversation(example.messages)
