"""The chat tab's components and events. Its state is in chat_tab.js.

Gradio's `ChatInterface` does not fit: it sends the model a history that the server holds, and it empties the message
box after each answer.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.processing_utils import save_pil_to_cache
from gradio.utils import get_upload_folder

from pixelvl.demo.chat_session import ChatConfig, ChatSession, Reply
from pixelvl.demo.errors import show_error
from pixelvl.demo.turns import ChatRequest
from pixelvl.demo.worker import ModelWorker
from pixelvl.utils.photographs import HELD_OUT_PHOTOGRAPHS, TRAINING_PHOTOGRAPHS

_EXAMPLES = ((HELD_OUT_PHOTOGRAPHS[0], "What animal is this?"), (TRAINING_PHOTOGRAPHS[1], "Describe the image."))
_PLACEHOLDER = "Attach images or a video with the paper clip, and ask about them. Or try an example."
_TASK_PLACEHOLDER = "Attach an image with the paper clip, and send it without text to run the task of this model."
_UPDATE_INTERVAL_SECONDS = 0.3  # an update for every token would take longer than the model does
_SERVER_EVENT_OPTIONS: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}


def add_chat_tab(page: gr.Blocks, model_name: str, config: ChatConfig, worker: ModelWorker) -> None:
    """Add the chat components to the current Gradio container.

    Args:
        page: The page, whose load event restores the conversation.
        model_name: Keeps the stored conversations of different models apart.
        config: How the model answers.
        worker: Runs the model.
    """
    examples = [
        {"text": text, "files": [save_pil_to_cache(photograph.load(), get_upload_folder(), photograph.name, "png")]}
        for photograph, text in _EXAMPLES
    ]
    chatbot = gr.Chatbot(
        show_label=False,
        placeholder=_TASK_PLACEHOLDER if config.task_prompt else _PLACEHOLDER,
        examples=examples,
        render_markdown=False,
        latex_delimiters=[],
        buttons=[],
        height="max(200px, calc(100dvh - 290px))",
        elem_id="chat",
    )
    message_box = gr.MultimodalTextbox(
        show_label=False,
        placeholder="Ask a question",
        file_count="multiple",
        max_plain_text_length=1 << 30,  # a longer paste would become a file
        interactive=True,
        elem_id="message",
    )
    gr.HTML('<p id="notice" role="status"></p>', padding=False)
    # These carry JSON between the script and the server.
    request, response, example = (gr.Textbox(visible="hidden") for _ in range(3))
    session = gr.State(ChatSession())
    outputs = [chatbot, message_box, request]

    def add_handler(event: Callable[..., Any], method_name: str, *inputs: Any) -> Any:
        return event(None, list(inputs), outputs, js=f"(...values) => window.pixelvlChat.{method_name}(...values)")

    script = files("pixelvl.demo").joinpath("chat_tab.js").read_text(encoding="utf-8")
    page.load(None, None, outputs, js=f"() => (\n{script})({json.dumps(f'pixelvl {model_name}')})")
    chatbot.example_select(_serialize_example, None, example, **_SERVER_EVENT_OPTIONS)
    for turn_started in (
        add_handler(message_box.submit, "submit", message_box),
        add_handler(example.change, "submitExample", example),
        add_handler(chatbot.retry, "retry"),
    ):
        add_handler(turn_started.then, "send")
    add_handler(response.change, "receive", response, message_box)
    add_handler(message_box.stop, "stop", message_box)
    add_handler(chatbot.undo, "undo", message_box)
    add_handler(chatbot.clear, "clear")
    message_box.change(None, message_box, js="(draft) => window.pixelvlChat?.saveDraft(draft)")
    # No concurrency limit, so that a request can abort the one before it. The worker runs them one at a time.
    request.change(
        partial(_stream_reply, config, worker),
        [request, session],
        response,
        trigger_mode="multiple",
        concurrency_limit=None,
        **_SERVER_EVENT_OPTIONS,
    )


def _serialize_example(selection: gr.SelectData) -> str:
    """Return the example as a draft. Its nonce makes a repeated selection fire a change event too."""
    example_files = [file | {"orig_name": Path(file["path"]).name} for file in selection.value["files"]]
    return json.dumps({"text": selection.value["text"], "files": example_files, "nonce": uuid.uuid4().hex})


def _stream_reply(config: ChatConfig, worker: ModelWorker, request_json: str, session: ChatSession) -> Iterator[Any]:
    """Yield the reply so far as JSON. A later request of the session, or closing this iterator, aborts it."""
    request = ChatRequest.model_validate_json(request_json)
    session.latest_request_id = max(session.latest_request_id, request.id)
    if not request.turns:
        yield gr.skip()
        return
    turn = request.turns[-1]
    if turn.files and not turn.text.strip() and config.task_prompt:
        turn.text = config.task_prompt
    reply = Reply(question=turn.text)
    future = worker.submit(session.generate_reply, config, request.turns, reply)
    try:
        while wait([future], _UPDATE_INTERVAL_SECONDS).not_done and session.latest_request_id == request.id:
            yield _serialize_reply(request.id, "generating", reply)
    finally:
        reply.aborted.set()
    if session.latest_request_id != request.id:
        yield gr.skip()  # Gradio sends the last value again at the end
    elif error := future.exception():
        show_error(error)
        yield _serialize_reply(request.id, "failed", reply)
    else:
        yield _serialize_reply(request.id, "finished", reply)


def _serialize_reply(request_id: int, status: str, reply: Reply) -> str:
    return json.dumps(
        {
            "id": request_id,
            "status": status,
            "text": reply.question,
            "answer": reply.answer,
            "reasoning": reply.reasoning,
            "isCutShort": reply.is_cut_short,
            "drawing": reply.drawing,
        }
    )
