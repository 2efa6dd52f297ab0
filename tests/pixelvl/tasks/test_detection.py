import re

import pytest

import tiny
from pixelvl.boxes import Box
from pixelvl.data.examples import LabeledBox
from pixelvl.loading import load_processor
from pixelvl.tasks import BoxFormat, DetectionTask, load_box_format
from pixelvl.tasks.base import Target
from pixelvl.tasks.box_formats import ResizeLimits
from pixelvl.tasks.detection_metrics import Detection

TASK = DetectionTask(classes=["cat", "dog"])
CAT = LabeledBox("cat", Box(0.1, 0.2, 0.5, 1.0))
QWEN2_5 = BoxFormat("qwen2_5_vl", ResizeLimits(28, 56 * 56, 280 * 140))  # 2000 x 1000 becomes 280 x 140
CAT_TEXTS = {
    BoxFormat(): '[{"label": "cat", "box": [0.100, 0.200, 0.500, 1.000]}]',
    BoxFormat("qwen3_vl"): '[{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}]',
    QWEN2_5: '[{"bbox_2d": [28, 28, 140, 140], "label": "cat"}]',
    BoxFormat("qwen2_vl"): "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,1000)<|box_end|>",
}


def create_target(*objects):
    """`objects` are in the pixels of a 100 x 100 image."""
    return Target([item._replace(box=item.box.scale((0.01, 0.01))) for item in objects], (100, 100))


@pytest.mark.parametrize(("box_format", "text"), CAT_TEXTS.items(), ids=lambda value: getattr(value, "name", ""))
def test_each_format_writes_and_reads_its_notation(box_format, text):
    task = DetectionTask(classes=["cat", "dog"], box_format=box_format)
    assert task.format_target(Target([CAT], (2000, 1000))) == text
    [detection] = task.find_objects(f"```json\n{text}\n```", (2000, 1000))
    assert detection.label == "cat" and detection.box == pytest.approx((200, 200, 1000, 1000))
    if box_format.name != "qwen2_vl":
        assert re.fullmatch(task.grammar.regex, text) and re.fullmatch(task.grammar.regex, "[]")
        assert not re.fullmatch(task.grammar.regex, text.replace("cat", "cow"))


@pytest.mark.parametrize("box_format", CAT_TEXTS, ids=lambda box_format: box_format.name)
def test_decimal_fractions_are_read_in_every_format(box_format):
    assert box_format.parse("[0.1, 0.2, 0.5, 1.0]", (200, 100))[0].box == pytest.approx((20, 20, 100, 100))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_vl"), ("qwen2_vl", "qwen2_vl"), ("smolvlm", "fractions")],
)
def test_stock_model_has_its_familys_format(stock_dir, kind, expected):
    assert load_box_format(stock_dir(kind)) == BoxFormat(expected)


def test_qwen2_5_coordinates_span_the_image_that_its_processor_produces(stock_dir):
    images = load_processor(stock_dir("qwen2_5_vl")).image_processor
    _, rows, columns = images(tiny.create_image(333, 170))["image_grid_thw"][0]
    text = f'{{"bbox_2d": [0, 0, {columns * images.patch_size // 2}, {rows * images.patch_size // 2}], "label": "a"}}'
    assert load_box_format(stock_dir("qwen2_5_vl")).parse(text, (333, 170))[0].box == pytest.approx((0, 0, 166.5, 85))


def test_map_matches_case_worked_by_hand():
    square, far_square = Box(0, 0, 50, 50), Box(50, 50, 100, 100)
    targets = [create_target(LabeledBox("cat", square), LabeledBox("dog", far_square))]
    targets += [create_target(LabeledBox("cat", square)), create_target()]
    predictions = [
        [Detection("cat", square, 0.9), Detection("dog", Box(50, 50, 100, 86), 0.6)],  # IoU 1 and 0.72
        [Detection("cat", square, 0.7)],
        [Detection("cat", square, 0.8)],  # a false positive, ranked between the two true ones
    ]
    # Cats: the precision is 1 at 51 of the 101 recall levels, and 2/3 at the others, for every IoU threshold.
    cat_ap = (51 + 50 * 2 / 3) / 101
    # Dogs: the box matches at the thresholds 0.5 to 0.7, which are 5 of 10.
    results = TASK.compute_metrics(predictions, targets)
    assert (results["map"], results["map_50"]) == pytest.approx(((cat_ap + 0.5) / 2, (cat_ap + 1) / 2))
    assert (results["precision"], results["recall"]) == (3 / 4, 1)
    assert results["classes"]["cat"]["ap"] == pytest.approx(cat_ap) and results["classes"]["dog"]["support"] == 1


def test_swapped_labels_and_missing_answers_score_zero():
    boxes = (Box(0, 0, 50, 50), Box(50, 50, 100, 100))
    target = create_target(*map(LabeledBox, ("cat", "dog"), boxes))
    for prediction in (list(map(Detection, ("dog", "cat"), boxes)), [], None):
        assert TASK.score(prediction, target) == TASK.compute_metrics([prediction], [target])["map_50"] == 0


def test_box_in_a_crowd_region_is_ignored():
    target = create_target(LabeledBox("cat", Box(0, 0, 40, 40)), LabeledBox("cat", Box(50, 50, 100, 100), True))
    prediction = [Detection("cat", Box(60, 60, 70, 70), 0.9), Detection("cat", Box(0, 0, 40, 40), 0.5)]
    results = TASK.compute_metrics([prediction], [target])
    assert (results["map"], results["precision"], TASK.score(prediction, target)) == pytest.approx((1, 1, 1))
