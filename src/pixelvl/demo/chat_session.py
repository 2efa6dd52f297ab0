"""Answers the requests of one browser tab."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from threading import Event

from gradio.processing_utils import save_pil_to_cache
from gradio.utils import get_upload_folder

from pixelvl.boxes import BOX_PATTERN, draw_boxes
from pixelvl.demo.turns import Turn, get_media_kind, require_uploaded_files, to_conversation
from pixelvl.generation.chat import Chat
from pixelvl.tasks import BoxFormat, Task
from pixelvl_core.media.image_loading import load_image

_DRAWING_SIZE = (768, 768)


@dataclass(frozen=True)
class ChatConfig:
    """What the sessions of all browser tabs share.

    Attributes:
        create_chat: Returns a new `Chat`.
        task: The task that was saved with the model, if any.
        box_format: The notation of boxes in the model's answers.
    """

    create_chat: Callable[[], Chat]
    task: Task | None
    box_format: BoxFormat

    @property
    def task_prompt(self) -> str | None:
        return self.task.prompt if self.task else None


@dataclass
class Reply:
    """An answer in progress. The model's thread writes it, and the request's thread reads it.

    Attributes:
        question: The text that the model is asked, which may be the prompt of its task.
        answer: The answer so far.
        reasoning: The reasoning so far.
        is_cut_short: Whether generation ended at the token limit.
        drawing: The path of the last image with the answer's boxes drawn on it, if the answer has any.
        aborted: Stops generation at the next token.
    """

    question: str
    answer: str = ""
    reasoning: str = ""
    is_cut_short: bool = False
    drawing: str | None = None
    aborted: Event = field(default_factory=Event)

    def append_answer(self, chunk: str) -> None:
        self.raise_if_aborted()
        self.answer += chunk

    def append_reasoning(self, chunk: str) -> None:
        self.raise_if_aborted()
        self.reasoning += chunk

    def raise_if_aborted(self) -> None:
        if self.aborted.is_set():
            raise CancelledError


class ChatSession:
    """A tab's `Chat`. It is only a cache: if a request has other turns than the cached ones, the model reads those.

    Attributes:
        latest_request_id: The highest request id that the tab has sent.
    """

    def __init__(self) -> None:
        self.latest_request_id = 0
        self._chat: Chat | None = None
        self._cached_turns: list[Turn] = []

    def generate_reply(self, config: ChatConfig, turns: list[Turn], reply: Reply) -> None:
        """Answer the last of `turns`, writing to `reply`. This must run in the model's thread."""
        reply.raise_if_aborted()
        require_uploaded_files(turns)
        *previous_turns, turn = turns
        chat = self._chat = self._chat or config.create_chat()
        if previous_turns != self._cached_turns:
            chat.restore(to_conversation(previous_turns))
            self._cached_turns = previous_turns
        task = config.task if turn.text == config.task_prompt else None  # other questions are unconstrained
        reply.answer = chat.ask(
            turn.text,
            images=turn.get_media_files("image"),
            videos=turn.get_media_files("video"),
            on_text=reply.append_answer,
            on_reasoning=reply.append_reasoning,
            grammar=task.grammar if task else None,
        )
        self._cached_turns = [*previous_turns, turn.model_copy(update={"answer": reply.answer})]
        reply.reasoning, reply.is_cut_short = chat.reasoning, chat.cut_short
        reply.drawing = _save_box_drawing(turns, reply.answer, config.box_format)


def _save_box_drawing(turns: list[Turn], answer: str, box_format: BoxFormat) -> str | None:
    """Draw the boxes of `answer` on the conversation's last file, if that is an image. Return the drawing's path."""
    files = [file for turn in turns for file in turn.files]
    if not (files and get_media_kind(files[-1]) == "image" and BOX_PATTERN.search(answer)):
        return None
    image = load_image(files[-1])
    parsed_boxes = box_format.parse(answer, image.size)
    if not parsed_boxes:
        return None
    captions = [(parsed.has_explicit_label and parsed.label) or "" for parsed in parsed_boxes]
    drawing = draw_boxes(image, [parsed.box for parsed in parsed_boxes], captions)
    drawing.thumbnail(_DRAWING_SIZE)
    return save_pil_to_cache(drawing, get_upload_folder(), format="png")
