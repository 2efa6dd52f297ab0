"""The page and its tabs."""

from functools import partial
from typing import Any

import gradio as gr

from pixelvl.demo.chat_session import ChatConfig
from pixelvl.demo.chat_tab import add_chat_tab
from pixelvl.demo.image_tab import add_image_tab, escape_html
from pixelvl.demo.worker import ModelWorker
from pixelvl.early_fusion import word_map
from pixelvl.engine.sampling_params import REASONING_TOKENS
from pixelvl.generation.chat import Chat
from pixelvl.models.chat.thinking import is_thinking
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.tasks import Task, load_box_format, load_task
from pixelvl.utils.names import get_public_name
from pixelvl.visualization.reconstruction import reconstruct

PAGE_STYLE = """
h1 { font-size: 1.3rem; overflow-wrap: anywhere }
#chat .message span { white-space: pre-wrap }
#chat .message img, #chat video { max-height: 220px }
#chat button[aria-label="Share"] { display: none }
#notice { margin: 0 }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(200px, 1fr)); gap: 1rem }
.figures figure { margin: 0 }
.figures img { width: 100%; margin: 0.5rem 0 0 }
"""
_RECONSTRUCTION_DESCRIPTION = (
    "The codebook's version replaces each 32 x 32 patch with the nearest codeword. The model's version predicts each "
    "patch from the real ones before it, so it is not generation. A higher PSNR is closer to the image."
)
_WORD_MAP_DESCRIPTION = (
    "How strongly a word of the text and the image's patches attend to each other in the pre-decoder. Each color "
    "scale runs from the lowest attention (dark) to the highest (bright)."
)


def build_page(
    model: Model, processor: Processor, location: ModelLocation, worker: ModelWorker, **chat_options: Any
) -> gr.Blocks:
    """Build the page with the tabs that `model` supports.

    Args:
        model: The loaded model.
        processor: Its processor.
        location: Where the model was loaded from, which gives its name, its task and its box format.
        worker: Runs the model.
        **chat_options: Passed to each browser tab's `Chat`.

    Returns:
        The page, which is not launched yet.
    """
    vlm = VisionLanguageModel(model, processor)
    model_name, task = get_public_name(location), load_task(location, processor)
    create_chat = partial(Chat, model, processor, **(_get_task_options(task, processor) | chat_options))
    create_chat()  # refuses an invalid option now, and not at the first message
    chat_config = ChatConfig(create_chat, task, load_box_format(location, processor))
    with gr.Blocks(title="PixelVL", analytics_enabled=False) as page:
        gr.HTML(f"<h1>PixelVL: {escape_html(model_name)}</h1>", padding=False)
        with gr.Tab("Chat"):
            add_chat_tab(page, model_name, chat_config, worker)
        with gr.Tab("Reconstruction"):
            if vlm.pixel_state.codebook is None:
                gr.Markdown("This model has no codebook. `pixelvl train uvu-pretrain` gives it one.")
            else:
                add_image_tab(
                    partial(reconstruct, model, processor), worker, "Reconstruct", _RECONSTRUCTION_DESCRIPTION
                )
        if vlm.family.tower_reads_text:
            with gr.Tab("Word map"):
                add_image_tab(
                    partial(word_map, model, processor), worker, "Map", _WORD_MAP_DESCRIPTION, ["Text", "Word"]
                )
    return page


def _get_task_options(task: Task | None, processor: Processor) -> dict[str, Any]:
    """Return the options of `Chat` that a saved task sets. Its token limit must not cut other answers short."""
    if task is None:
        return {}
    options: dict[str, Any] = {"system": task.system_prompt}
    if task.max_answer_tokens > Task.max_answer_tokens:
        options["max_new_tokens"] = task.max_answer_tokens + (REASONING_TOKENS if is_thinking(processor) else 0)
    return options
