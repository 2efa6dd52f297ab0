"""Reports errors on the page."""

import html
import logging
import re

import gradio as gr
from gradio.utils import get_upload_folder

from pixelvl_core.errors import InputError

logger = logging.getLogger(__name__)


def show_error(error: BaseException) -> None:
    """Show `error` as a toast. Raising it would cover the page's components with the word "Error"."""
    if isinstance(error, InputError):
        upload_path_prefix = rf"{re.escape(get_upload_folder())}[/\\]\w+[/\\]"
        message = re.sub(upload_path_prefix, "", str(error))
    else:
        logger.error("The model failed.", exc_info=error)
        message = f"The model failed ({type(error).__name__}). The demo's terminal has the traceback."
    gr.Warning(html.escape(message), title="Request failed")  # Gradio reads the message as HTML
