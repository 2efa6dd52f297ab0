"""The demo in a real browser. The tests share one server and one browser."""

import io
import json
import os
import shutil
import socket
import threading
import time
from dataclasses import dataclass, field, replace

import numpy as np
import psutil
import pytest
from PIL import Image

import tiny
from pixelvl.codebooks.report import save_report
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference
from pixelvl.models.families import get_model_family
from pixelvl.tasks import ClassificationTask
from pixelvl.tasks.storage import serialize_task
from pixelvl_core.errors import InputError

gr = pytest.importorskip("gradio")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

BROWSER = os.environ.get("PIXELVL_TEST_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
BROWSER_ARGUMENTS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = '<img src=x onerror="window.ran=1"> **bold** ![a](/leak) $$x$$'
TIMEOUT_SECONDS = 15
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium, or PIXELVL_TEST_BROWSER")]


class DemoServer:
    """The demo on a free loopback port. Gradio's environment variable names another address, which it must ignore."""

    def __init__(self, model_directory):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.model_directory, self.url = model_directory, f"http://127.0.0.1:{self.port}"

    def start(self):
        from pixelvl.demo import serve

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
            patch.setattr(gr.Blocks, "block_thread", lambda blocks: setattr(self, "blocks", blocks))
            serve(self.model_directory, port=self.port, max_new_tokens=5)

    def stop(self):
        self.blocks.close()


@dataclass
class MockModel:
    """Controls the answers of `MockChat`, and records its prompts.

    Attributes:
        answer: Replaces the default answer, which is "Seen N" for a prompt of N messages.
        error: Raised in place of an answer.
        prefill_blocked: While set, no token is generated and the request cannot be aborted.
        decoding_blocked: While set, generation continues after the answer's text.
        prompts: For each request, the texts and media types of each message.
        abort_count: The number of requests that were aborted during generation.
    """

    answer: str | None = None
    error: Exception | None = None
    prefill_blocked: threading.Event = field(default_factory=threading.Event)
    decoding_blocked: threading.Event = field(default_factory=threading.Event)
    prompts: list = field(default_factory=list)
    abort_count: int = 0


class MockChat:
    """The members of `Chat` that the demo uses."""

    reasoning, cut_short = "", False

    def __init__(self, model):
        self.model, self.messages = model, []

    def restore(self, conversation):
        self.messages = [[part.get("text", part["type"]) for part in message["content"]] for message in conversation]

    def ask(self, text, images, videos, on_text, on_reasoning, grammar):
        if self.model.error:
            raise self.model.error
        prompt = [*self.messages, [*["image"] * len(images), *["video"] * len(videos), text]]
        self.model.prompts.append(prompt)
        while self.model.prefill_blocked.is_set():
            time.sleep(0.05)
        answer = self.model.answer or f"Seen {len(prompt)}"
        try:
            on_text(answer)
            while self.model.decoding_blocked.is_set():
                on_text("")
                time.sleep(0.05)
        except Exception:
            self.model.abort_count += 1
            raise
        self.messages = [*prompt, [answer]]
        return answer


class ChatPage:
    """The chat tab in one browser tab."""

    def __init__(self, page):
        self.page = page
        self.history, self.notice = page.locator("#chat"), page.locator("#notice")
        self.textarea, self.stop_button = page.locator("#message textarea"), page.locator("#message .stop-button")
        self.attachments = page.locator("#message .thumbnail-item:not(:has(.wrap))")

    def open(self, url):
        self.page.goto(url)
        self.page.wait_for_function("window.pixelvlChat")
        return self

    def send(self, text, *files):
        for file_count, file in enumerate(files, 1):
            with self.page.expect_file_chooser() as file_chooser:
                self.page.locator("#message .upload-button").click()
            file_chooser.value.set_files(file)
            expect(self.attachments).to_have_count(file_count)
        self.textarea.fill(text)
        self.textarea.press("Enter")

    def click(self, button_name):
        self.history.get_by_role("button", name=button_name).click()

    def expect_text(self, text):
        expect(self.history.get_by_text(text, exact=True)).to_be_visible()

    def expect_no_text(self, text):
        expect(self.history.get_by_text(text)).to_have_count(0)

    def expect_answer(self, text):
        self.expect_text(text)
        expect(self.stop_button).to_have_count(0)

    def expect_usable(self):
        expect(self.page.get_by_text("Error", exact=True)).to_have_count(0)
        expect(self.textarea).to_be_editable()

    def get_drawn_box(self):
        """Return the bounds of the outline in the last image."""
        url = self.history.locator("img").last.get_attribute("src")
        drawing = np.array(Image.open(io.BytesIO(self.page.request.get(url).body())))
        rows, columns = np.nonzero((drawing == (0, 255, 0)).all(-1))
        return columns.min(), rows.min(), columns.max(), rows.max()

    def get_last_answer(self):
        """Return the exact text of the last answer, once that is finished."""
        expect(self.textarea).to_have_value("")
        expect(self.stop_button).to_have_count(0)
        (state,) = self.page.evaluate("Object.entries(sessionStorage).filter(([key]) => key.startsWith('pixelvl'))")
        return json.loads(state[1])["turns"][-1]["answer"]


@pytest.fixture(scope="module")
def server(haplo_dir, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("uploads")))
        server = DemoServer(haplo_dir)
        server.start()
        yield server
        server.stop()


@pytest.fixture
def model(monkeypatch):
    from pixelvl.demo.chat_session import ChatSession

    def generate_mock_reply(session, config, *args):
        generate_reply(session, replace(config, create_chat=lambda: MockChat(model)), *args)

    model, generate_reply = MockModel(), ChatSession.generate_reply
    monkeypatch.setattr(ChatSession, "generate_reply", generate_mock_reply)
    yield model
    model.prefill_blocked.clear()
    model.decoding_blocked.clear()


@pytest.fixture
def image_file(tmp_path):
    tiny.create_image().save(file := tmp_path / "a.png")
    return file


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
        yield driver.chromium.launch(executable_path=BROWSER, args=BROWSER_ARGUMENTS)


@pytest.fixture(scope="module")
def browser_context(browser):
    """One profile for all tabs, so that Gradio's scripts are cached."""
    return browser.new_context()


@pytest.fixture
def page(server, browser_context):
    """A new tab. It must run no injected script and request nothing from another host."""
    page, requested_urls = browser_context.new_page(), []
    page.on("request", lambda request: requested_urls.append(request.url))
    yield page
    has_run_script = page.evaluate("window.ran")
    page.close()
    assert has_run_script is None
    allowed_prefixes = (server.url, "data:", "blob:")
    assert not [url for url in requested_urls if url.endswith("/leak") or not url.startswith(allowed_prefixes)]


@pytest.fixture
def chat(server, page):
    return ChatPage(page).open(server.url)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_server_listens_on_loopback_only(server):
    connections = psutil.Process().net_connections()
    addresses = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert [address.ip for address in addresses if address.port == server.port] == ["127.0.0.1"]


@pytest.fixture(scope="module")
def task_server(server, stock_dir, tmp_path_factory):
    """A Qwen3-VL with a saved classification task."""
    model_directory = shutil.copytree(stock_dir("qwen3_vl"), tmp_path_factory.mktemp("task") / "model")
    task = ClassificationTask(prompt="Which colour?", classes=["red", "blue"])
    (model_directory / "task.json").write_text(json.dumps(serialize_task(task)))
    task_server = DemoServer(model_directory)
    task_server.start()
    yield task_server
    task_server.stop()


@pytest.fixture
def task_chat(task_server, browser_context):
    with browser_context.new_page() as page:
        yield ChatPage(page).open(task_server.url)


def test_task_applies_only_to_image_without_text(task_chat, task_server, image_file):
    reference = Chat(*load_for_inference(task_server.model_directory), max_new_tokens=5)
    expected = reference.ask("What colour is it?", [image_file])
    assert expected.strip() not in ("", "red", "blue")
    task_chat.send("What colour is it?", image_file)
    assert task_chat.get_last_answer() == expected
    expect(task_chat.history).to_contain_text(expected.strip())

    task_chat.click("Clear")
    task_chat.send("", image_file)
    task_chat.expect_text("Which colour?")
    assert task_chat.get_last_answer() in ("red", "blue")


def test_boxes_are_drawn_in_qwen_format(task_chat, model, tmp_path):
    model.answer = '[{"bbox_2d": [250, 250, 750, 750], "label": "x"}]'
    Image.new("RGB", (200, 100), "navy").save(image_file := tmp_path / "navy.png")
    task_chat.send("Where?", image_file)
    task_chat.expect_answer(model.answer)
    expect(task_chat.history.locator("img")).to_have_count(2)
    assert task_chat.get_drawn_box() == (50, 25, 150, 75)


def test_conversation_with_image_and_16_frame_video_matches_chat(chat, haplo_dir, image_file, tmp_path, monkeypatch):
    def record_frames(*args):
        decoded_videos.append(load_video(*args))
        return decoded_videos[-1]

    video_file, decoded_videos = tiny.write_video(tmp_path / "clip.webm", 16), []
    model, processor = load_for_inference(haplo_dir)
    reference = Chat(model, processor, max_new_tokens=5)
    family_class = type(get_model_family(model.config))
    load_video = family_class.load_video
    monkeypatch.setattr(family_class, "load_video", record_frames)
    turns = [("What?", [image_file], []), ("And?", [], [video_file]), ("Why?", [], [])]
    for turn_count, (text, images, videos) in enumerate(turns, 1):
        chat.send(text, *images, *videos)
        expect(chat.history.get_by_text("Cut short")).to_have_count(turn_count)
        assert chat.get_last_answer() == reference.ask(text, images, videos)
    expect(chat.history.locator("video")).to_have_count(1)
    # The demo decoded the video first. Frame n has the gray level 10 n.
    gray_levels = [frame.getpixel((40, 16))[0] for frame in decoded_videos[0]]
    assert gray_levels == pytest.approx(list(range(0, 160, 10)), abs=4)


def test_boxes_are_drawn_and_markup_stays_text(chat, model, tmp_path):
    model.answer = first_answer = f"{MARKUP} [0.25, 0.25, 0.75, 0.75]"
    Image.new("RGB", (200, 100), "navy").save(image_file := tmp_path / "<img src=x onerror=window.ran=1>.png")
    chat.send(MARKUP, image_file)
    images = chat.history.locator("img")
    expect(images).to_have_count(2)
    expect(chat.history.get_by_text(MARKUP)).to_have_count(2)
    expect(images.first).to_have_js_property("naturalWidth", 200)
    assert chat.get_drawn_box() == (50, 25, 150, 75)

    model.answer = "[0.1, 0.1, 0.5, 0.5]"
    chat.send("And here?", tiny.write_video(tmp_path / "clip.webm", 2))
    chat.expect_answer(model.answer)
    expect(images).to_have_count(2)
    assert model.prompts[-1][:2] == [["image", MARKUP], [first_answer]]


def test_empty_message_and_model_error_show_cause_and_restore_draft(chat, model):
    chat.send("First")
    chat.expect_answer("Seen 1")
    chat.send("")
    expect(chat.notice).to_contain_text("The message is empty")
    model.error = RuntimeError("internal detail")
    chat.send("Second")
    expect(chat.page.get_by_text("The model failed (RuntimeError)")).to_be_visible()
    expect(chat.textarea).to_have_value("Second")
    chat.expect_no_text("Second")
    chat.expect_answer("Seen 1")
    chat.expect_usable()


def test_unreadable_image_is_named_and_returns_to_draft(chat, tmp_path):
    (text_file := tmp_path / "notes.jpg").write_text("text")
    chat.send("What is this?", text_file)
    expect(chat.page.get_by_text("Cannot read image 'notes.jpg' (not an image file)")).to_be_visible()
    expect(chat.textarea).to_have_value("What is this?")
    expect(chat.attachments).to_have_count(1)
    chat.expect_usable()


def test_request_cannot_name_file_outside_upload_directory(server, image_file):
    from pixelvl.demo.turns import Turn, require_uploaded_files

    upload_directory = os.environ["GRADIO_TEMP_DIR"]
    traversal = os.path.join(upload_directory, os.path.relpath(image_file, upload_directory))
    for file in (str(image_file), traversal, os.path.join(upload_directory, "a.png")):
        with pytest.raises(InputError, match=r"'a\.png' is not among the uploads"):
            require_uploaded_files([Turn(text="", files=[file])])


@pytest.mark.parametrize("phase", ["prefill", "decoding"])
def test_clear_during_answer_takes_effect_at_once(chat, model, image_file, phase):
    blocked = model.prefill_blocked if phase == "prefill" else model.decoding_blocked
    blocked.set()
    chat.send("First", image_file)
    wait_until(lambda: model.prompts)
    chat.expect_text("Generating" if phase == "prefill" else "Seen 1")
    chat.click("Clear")
    chat.send("Second")
    chat.expect_text("Second")
    chat.expect_no_text("First")
    chat.page.wait_for_timeout(700)  # two update intervals, in which the old answer must not return
    blocked.clear()
    chat.expect_answer("Seen 1")
    chat.expect_no_text("First")
    expect(chat.history.locator("img")).to_have_count(0)
    assert model.prompts == [[["image", "First"]], [["Second"]]]
    assert model.abort_count == 1
    assert "First" not in chat.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_each_tab_keeps_its_conversation_after_reload(chat, server, browser_context, model):
    other_chat = ChatPage(browser_context.new_page()).open(server.url)
    chat.send("Left")
    chat.expect_answer("Seen 1")
    other_chat.send("Right")
    other_chat.expect_answer("Seen 1")
    for tab, text, other_text in [(chat, "Left", "Right"), (other_chat, "Right", "Left")]:
        tab.page.reload()
        tab.expect_text(text)
        tab.expect_no_text(other_text)
        tab.send("Next")
        tab.expect_answer("Seen 3")
        assert model.prompts[-1] == [[text], ["Seen 1"], ["Next"]]
    other_chat.page.close()


def test_send_during_answer_keeps_draft(chat, model):
    model.decoding_blocked.set()
    chat.send("First")
    expect(chat.textarea).to_have_value("")
    chat.page.keyboard.type("Second", delay=80)
    chat.expect_text("Seen 1")
    chat.textarea.press("Enter")
    expect(chat.notice).to_contain_text("Your message is kept")
    model.decoding_blocked.clear()
    chat.expect_answer("Seen 1")
    expect(chat.textarea).to_have_value("Second")
    chat.textarea.press("Enter")
    chat.expect_answer("Seen 3")
    assert model.prompts == [[["First"]], [["First"], ["Seen 1"], ["Second"]]]


def test_send_while_server_is_down_keeps_draft(chat, server, model, image_file):
    chat.send("First", image_file)
    chat.expect_answer("Seen 1")
    server.stop()
    try:
        chat.send("Second")
        expect(chat.notice).to_contain_text("The server is unreachable")
        expect(chat.textarea).to_have_value("Second")
        chat.expect_no_text("Second")
    finally:
        server.start()
    chat.textarea.press("Enter")
    chat.expect_answer("Seen 3")
    assert model.prompts[-1] == [["image", "First"], ["Seen 1"], ["Second"]]
    chat.expect_usable()


def test_stop_retry_and_undo_keep_draft(chat, model, image_file):
    model.decoding_blocked.set()
    chat.send("First", image_file)
    chat.expect_text("Seen 1")
    chat.textarea.fill("A draft")
    chat.stop_button.click()
    chat.expect_answer("Seen 1")
    wait_until(lambda: model.abort_count == 1)
    model.decoding_blocked.clear()
    model.answer = "Again"
    chat.click("Retry")
    chat.expect_answer("Again")
    assert model.prompts == [[["image", "First"]]] * 2
    expect(chat.textarea).to_have_value("A draft")
    chat.click("Undo")
    expect(chat.textarea).to_have_value("First\nA draft")
    expect(chat.attachments).to_have_count(1)
    chat.expect_no_text("Again")


def test_pending_indicator_shows_until_first_token(chat, model):
    model.prefill_blocked.set()
    model.decoding_blocked.set()
    chat.send("First")
    chat.expect_text("Generating")
    expect(chat.history.locator(".loading-spinner")).to_be_visible()
    model.prefill_blocked.clear()
    chat.expect_text("Seen 1")
    chat.expect_no_text("Generating")


def test_reload_before_first_token_returns_question_to_draft(chat, model, image_file):
    model.prefill_blocked.set()
    chat.send("First", image_file)
    chat.expect_text("Generating")
    chat.textarea.fill("A draft")
    chat.page.reload()
    expect(chat.textarea).to_have_value("First\nA draft")
    expect(chat.attachments).to_have_count(1)


@pytest.mark.parametrize(("width", "height"), [(1366, 650), (390, 700)])
def test_message_box_and_examples_fit_viewport(chat, model, width, height):
    chat.page.set_viewport_size({"width": width, "height": height})
    example = chat.page.get_by_text("What animal")
    for element in (chat.textarea, chat.page.get_by_text("paper clip"), example):
        expect(element).to_be_in_viewport(ratio=1)
    example.click()
    chat.expect_answer("Seen 1")
    expect(chat.history.locator("img")).to_be_visible()
    chat.send("")
    for element in (chat.textarea, chat.page.get_by_text("The message is empty")):
        expect(element).to_be_in_viewport(ratio=1)
    assert model.prompts == [[["image", "What animal is this?"]]]


def open_image_tab(page, tab_name, button_name):
    """Return the tab's panel and its button."""
    page.get_by_role("tab", name=tab_name).click()
    button = page.get_by_role("button", name=button_name, exact=True)
    return page.get_by_role("tabpanel").filter(has=button), button


def upload_file(panel, file):
    panel.locator("input[type=file]").set_input_files(file)
    expect(panel.locator(".file-preview")).to_be_visible()


def test_reconstruction_has_alt_text_and_saves_under_labels(chat, image_file):
    panel, button = open_image_tab(chat.page, "Reconstruction", "Reconstruct")
    upload_file(panel, image_file)
    button.click()
    expect(panel.locator("figure")).to_have_count(3)
    for figure, label in zip(panel.locator("figure").all(), ["Image", "Codebook", "Model"], strict=True):
        alt_text = figure.locator("img").get_attribute("alt")
        assert alt_text.startswith(label)
        expect(figure.locator("figcaption")).to_contain_text(alt_text)
        with chat.page.expect_download() as download:
            figure.get_by_role("link", name="Save").click()
        assert download.value.suggested_filename == alt_text.replace(",", "").replace(" ", "-") + ".png"
        assert Image.open(download.value.path()).width == figure.locator("img").evaluate("image => image.naturalWidth")


def test_unreadable_file_is_named_and_clears_results(chat, image_file, tmp_path):
    panel, button = open_image_tab(chat.page, "Reconstruction", "Reconstruct")
    upload_file(panel, image_file)
    button.click()
    expect(panel.locator("figure")).to_have_count(3)
    for name, cause in [("bad.heic", "HEIC is not read"), ("bad.png", "not an image file")]:
        (tmp_path / name).write_text("text")
        panel.get_by_role("button", name="Clear").click()
        upload_file(panel, tmp_path / name)
        button.click()
        expect(chat.page.get_by_text(f"Cannot read image '{name}' ({cause})")).to_be_visible()
        expect(panel.locator("figure")).to_have_count(0)
    expect(chat.page.get_by_text("Error", exact=True)).to_have_count(0)


def test_word_map_asks_for_missing_text_and_labels_results(chat, image_file):
    page = chat.page
    panel, button = open_image_tab(page, "Word map", "Map")
    upload_file(panel, image_file)
    page.set_viewport_size({"width": 390, "height": 700})
    button.click()
    expect(page.get_by_text("Fill in the Text field")).to_be_visible()
    panel.get_by_label("Text", exact=True).fill("A dog catches a café bird")
    for word, expected_text, figure_count in [
        ("", "Fill in the Word field", 0),
        ("Dog ", '"dog" to patches', 3),
        ("cat", "'cat' is not a word in", 0),
        (MARKUP, "$$x$$' is not a word", 0),
        ("café", '"café" to', 3),
    ]:
        panel.get_by_label("Word", exact=True).fill(word)
        button.press("Enter")  # a toast may cover it
        expect(label := page.get_by_text(expected_text)).to_be_visible()
        expect(panel.locator("figure")).to_have_count(figure_count)
    assert label.evaluate("element => parseFloat(getComputedStyle(element).fontSize)") >= 12
    assert panel.get_by_alt_text('Patches to "café"').bounding_box()["width"] > 250
    assert panel.get_by_role("link", name="Save").last.get_attribute("download").startswith("Patches-to-café-")


def test_codebook_report_is_legible_on_phone(browser, tmp_path, codebook_dir):
    (tmp_path / "photos/cats").mkdir(parents=True)
    tiny.create_image().save(tmp_path / "photos/cats/a.png")
    save_report(codebook_dir, tmp_path / "photos", tmp_path / "out")
    page = browser.new_page(viewport={"width": 390, "height": 700})
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.get_by_text("Peak signal-to-noise ratio").bounding_box()["width"] > 300
    assert page.locator("svg text").first.bounding_box()["height"] >= 12
    expect(page.get_by_text("cats/a.png").first).to_be_visible()
