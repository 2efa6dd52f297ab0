"""report.html in a real browser."""

import json
import os
import shutil

import pytest

from pixelvl.evaluation.run import evaluate_data
from scripted_answers import script_answers, write_image_rows

playwright = pytest.importorskip("playwright.sync_api")
BROWSER = os.environ.get("PIXELVL_TEST_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium, or PIXELVL_TEST_BROWSER")]
MARKUP = '<b id="markup">bold</b> {{ 7 * 7 }} ' + "x" * 90
CASES = {  # a row, and a wrong answer to it
    "text": ({"question": MARKUP, "answer": "red", "category": MARKUP}, MARKUP),
    "classification": ({"label": MARKUP}, "other"),
    "extraction": ({"answer": {MARKUP: "a", "total": 7}}, json.dumps({MARKUP: MARKUP, "total": 7})),
    "detection": ({"detections": [{"label": MARKUP, "box": [20, 20, 100, 100]}]}, "[0.6, 0.1, 0.9, 0.5]"),
}


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        arguments = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield driver.chromium.launch(executable_path=BROWSER, args=arguments)


@pytest.mark.parametrize("task", CASES)
def test_report_fits_a_dark_phone_screen_and_keeps_text_as_text(monkeypatch, tmp_path, uvu_dir, browser, task):
    row, answer = CASES[task]
    script_answers(monkeypatch, {"0.png": answer})
    evaluate_data(uvu_dir, write_image_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "out")
    (tmp_path / "0.png").unlink()
    page, urls = browser.new_page(viewport={"width": 360, "height": 740}, color_scheme="dark"), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(report_url := (tmp_path / "out/report.html").as_uri())

    assert [url for url in urls if not url.startswith("data:")] == [report_url]
    assert MARKUP in page.inner_text("body") and page.locator("#markup").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"
    assert page.locator("article img").evaluate("image => image.naturalWidth") == 200
    if task == "extraction":
        assert page.locator(".fields tbody tr").count() == 2 and MARKUP in page.inner_text(".fields .wrong")
    if task == "detection":
        image, box = (page.locator(selector).bounding_box() for selector in ("article img", ".box.reference"))
        assert ((box["x"] - image["x"]) / image["width"], box["width"] / image["width"]) == pytest.approx(
            (0.1, 0.4), abs=0.01
        )
