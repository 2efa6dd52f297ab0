"""A conversation in a terminal."""

import os
import re
import sys
from dataclasses import dataclass
from typing import TextIO

from pixelvl.generation.chat import Chat
from pixelvl.utils.names import require_file
from pixelvl.utils.terminal import escape_control_characters
from pixelvl_core.errors import InputError

_HELP = "/image FILE and /video FILE add to the next message. /clear starts again, and /exit or Ctrl-D ends."


@dataclass
class Console:
    """Streams answers to `output_stream`, and all else to `status_stream`. The files go with the next message."""

    chat: Chat
    output_stream: TextIO
    status_stream: TextIO
    images: list[str]
    videos: list[str]

    def answer_message(self, text: str) -> None:
        is_reasoning = False

        def write_reasoning(chunk: str) -> None:
            nonlocal is_reasoning
            _write_text(self.status_stream, ("" if is_reasoning else "(Reasoning: ") + escape_control_characters(chunk))
            is_reasoning = True

        def write_answer(chunk: str) -> None:
            nonlocal is_reasoning
            _write_text(self.status_stream, ")\n" if is_reasoning else "")
            is_reasoning = False
            _write_text(self.output_stream, escape_control_characters(chunk))

        self.chat.ask(text, self.images, self.videos, write_answer, write_reasoning)
        write_answer("\n")
        self.images, self.videos = [], []
        if self.chat.cut_short:
            _write_text(self.status_stream, "(Cut short at --max-new-tokens, or at the end of the model's context.)\n")

    def run_conversation(self) -> None:
        """One message a line. In a terminal a mistake or Ctrl-C ends only its turn, and from a pipe it ends all."""
        if is_terminal := sys.stdin.isatty():
            _write_text(self.status_stream, _HELP + "\n")
        while True:
            _write_text(self.status_stream, "> " if is_terminal else "")
            line = sys.stdin.readline()
            if not line or line.strip() in ("/exit", "/quit"):
                return
            try:
                self._handle_line(line.strip())
            except (InputError, KeyboardInterrupt) as error:
                if not is_terminal:
                    raise
                self.images, self.videos = [], []
                cause = (
                    f"error: {escape_control_characters(str(error))}" if isinstance(error, InputError) else "\nStopped."
                )
                _write_text(self.status_stream, f"{cause} That message and its files are dropped.\n")

    def _handle_line(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command in ("/image", "/video"):
            file = os.path.expanduser(argument.strip().strip("'\""))  # a terminal quotes a file that is dropped on it
            file = file if os.path.exists(file) else re.sub(r"\\(\W)", r"\1", file)  # or escapes it
            require_file(file)
            (self.images if command == "/image" else self.videos).append(file)
        elif line == "/clear":
            self.chat.clear()
            self.images, self.videos = [], []
        elif line == "/help":
            _write_text(self.status_stream, _HELP + "\n")
        elif line:
            self.answer_message(line)


def _write_text(stream: TextIO, text: str) -> None:
    stream.write(text)
    stream.flush()
