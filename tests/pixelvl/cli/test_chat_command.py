import io
import sys

import pytest

import tiny
from pixelvl.cli.main import main
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference
from pixelvl.utils.terminal import escape_control_characters


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def files(tmp_path):
    tiny.create_image().save(tmp_path / "my é.png")
    return str(tmp_path / "my é.png"), str(tiny.write_video(tmp_path / "clip.mp4", 5))


@pytest.mark.slow
def test_prompt_option_prints_only_the_answer(tuned_dirs, files, capsys):
    options = ["--image", files[0], "--video", files[1], "--prompt", "What?", "--max-new-tokens", "5"]
    assert main(["chat", str(tuned_dirs[1]), *options]) == 0
    expected = Chat(*load_for_inference(tuned_dirs[1]), max_new_tokens=5).ask("What?", files[:1], files[1:])
    assert capsys.readouterr().out == escape_control_characters(expected) + "\n"


def test_grammar_options_restrict_the_answer(uvu_dir, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text('{"type": "object", "additionalProperties": false}')
    for options, expected in ((["--schema", str(schema)], {"{}"}), (["--choices", "up", "down"], {"up", "down"})):
        assert main(["chat", str(uvu_dir), "--prompt", "Which?", *options]) == 0
        assert capsys.readouterr().out.strip() in expected


def test_conversation_continues_after_an_error_only_in_a_terminal(haplo_dir, files, capsys, monkeypatch):
    lines = f"One\n/image nothing.png\n\n/image '{files[0]}'\n/video {files[1]}\nTwo\n/clear\nOne\n/exit\nNever\n"
    chat = Chat(*load_for_inference(haplo_dir), max_new_tokens=5)
    first, second = (
        escape_control_characters(text) + "\n" for text in (chat.ask("One"), chat.ask("Two", files[:1], files[1:]))
    )
    for stream, status, expected in ((Keyboard, 0, first + second + first), (io.StringIO, 1, first)):
        monkeypatch.setattr(sys, "stdin", stream(lines))
        assert main(["chat", str(haplo_dir), "--max-new-tokens", "5"]) == status
        printed = capsys.readouterr()
        assert printed.out == expected and "error: 'nothing.png' does not exist" in printed.err


def test_control_characters_in_an_answer_are_escaped():
    assert escape_control_characters("a\x1b[2Jb\r\x07\x9b\tc\n") == r"a\x1b[2Jb\r\x07\x9b" + "\tc\n"


def test_env_prints_versions_and_no_path(capsys):
    assert main(["env"]) == 0
    printed = capsys.readouterr().out
    assert f"- torch: {tiny.torch.__version__.partition('+')[0]}" in printed and sys.prefix not in printed
