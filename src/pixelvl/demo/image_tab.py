"""A tab that turns an uploaded image into labelled result images."""

import base64
import html
import io
import re
from collections.abc import Callable, Sequence
from typing import Protocol

import gradio as gr
from PIL import Image

from pixelvl.demo.errors import show_error
from pixelvl.demo.worker import ModelWorker
from pixelvl_core.errors import InputError


class Visualization(Protocol):
    """A result that consists of images."""

    def get_panels(self) -> dict[str, Image.Image]:
        """Return the images by their labels."""


def add_image_tab(
    visualize: Callable[..., Visualization],
    worker: ModelWorker,
    button_label: str,
    description: str,
    text_labels: Sequence[str] = (),
) -> None:
    """Add the components to the current Gradio container.

    Args:
        visualize: Takes an image's path, and then one string for each of `text_labels`.
        worker: Runs `visualize`.
        button_label: The label of the button. In lower case it is the element id of the results.
        description: Markdown that explains the results.
        text_labels: The labels of required text fields.
    """

    def render_results(file: str | None, *texts: str | None) -> str:
        try:
            if file is None:
                raise InputError("Add an image first.")
            for label, text in zip(text_labels, texts, strict=True):
                if not (text and text.strip()):
                    raise InputError(f"Fill in the {label} field first.")
            panels = worker.call(lambda: visualize(file, *texts).get_panels())
        except Exception as error:
            show_error(error)
            return ""
        figures = "".join(_render_figure(label, image) for label, image in panels.items())
        return f'<div class="figures">{figures}</div>'

    gr.Markdown(description)
    with gr.Row():
        # `gr.Image` would put transparent pixels on black, and raise its own error for an unreadable file.
        file_input = gr.File(label="Image", height=130)
        with gr.Column():
            text_inputs = [gr.Textbox(label=label) for label in text_labels]
            button = gr.Button(button_label, variant="primary")
    name = button_label.lower()
    results = gr.HTML(padding=False, elem_id=name)
    button.click(render_results, [file_input, *text_inputs], results, api_name=name, show_progress_on=file_input)
    file_input.change(None, None, results, js="() => ''")


def escape_html(text: str) -> str:
    """Escape `text` for `gr.HTML`, which also expands `${...}` and `{{...}}` templates."""
    return html.escape(text).replace("$", "&#36;").replace("{", "&#123;")


def _render_figure(label: str, image: Image.Image) -> str:
    """Return the image with its label as caption and alt text, and a link that saves it under that label."""
    png = io.BytesIO()
    image.save(png, "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    file_name = re.sub(r"[^\w.]+", "-", label).strip("-.") + ".png"
    caption = escape_html(label)
    link = f'<a href="{url}" download="{file_name}" aria-label="Save {caption}">Save</a>'
    return f'<figure><figcaption>{caption} {link}</figcaption><img src="{url}" alt="{caption}"></figure>'
