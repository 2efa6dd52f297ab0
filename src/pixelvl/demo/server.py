"""Serves the page, by default on loopback only."""

import os
import shutil
import sys
import time
from typing import Any

import gradio as gr
from huggingface_hub import cached_assets_path

from pixelvl.demo.page import PAGE_STYLE, build_page
from pixelvl.demo.worker import ModelWorker
from pixelvl.loading import load_for_inference, locate_vlm
from pixelvl.models.image_options import IMAGE_OPTIONS
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location

_MAX_UPLOAD_SIZE = "2gb"
_UPLOAD_RETENTION_SECONDS = 7 * 24 * 3600
_LOADING_OPTIONS = (*IMAGE_OPTIONS, "int8", "thinking")


def serve(
    model: Location,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    dtype: str | None = None,
    **options: Any,
) -> None:
    """Run the demo until Ctrl-C.

    Args:
        model: A model or an adapter, as a directory or a Hub id.
        host: The address to listen on. The demo has no login.
        port: The port. The default is the first free one from 7860.
        dtype: The dtype to load the model in. The default is the stored one.
        **options: `int8`, `thinking` and the image options go to `load_for_inference`, and the others to `Chat`.
    """
    location, worker = locate_vlm(model), ModelWorker()
    loading_options = {name: options.pop(name, None) for name in _LOADING_OPTIONS}
    loaded_model, processor = worker.call(load_for_inference, location, dtype, **loading_options)
    _set_up_upload_directory()
    page = worker.call(build_page, loaded_model, processor, location, worker, **options)
    # Gradio would take any of these that is omitted from an environment variable.
    exposure = {"server_name": host, "share": False, "ssr_mode": False, "mcp_server": False, "allowed_paths": []}
    try:
        _, url, _ = page.launch(
            **exposure,
            server_port=port,
            prevent_thread_lock=True,
            quiet=True,
            max_file_size=_MAX_UPLOAD_SIZE,
            footer_links=[],
            run_history=False,  # otherwise the browser would store cleared conversations
            css=PAGE_STYLE,
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),  # no web fonts
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port or '7860 or above'}. Choose another --port.") from error
    sys.stderr.write(f"Open {url} in a browser. Ctrl-C stops the demo.\n")
    sys.stderr.flush()
    page.block_thread()


def _set_up_upload_directory() -> None:
    """Store uploads in the user's cache, where an open conversation finds them after a restart. Delete expired ones."""
    if "GRADIO_TEMP_DIR" in os.environ:
        return
    upload_directory = cached_assets_path("pixelvl", "demo")
    upload_directory.chmod(0o700)
    os.environ["GRADIO_TEMP_DIR"] = str(upload_directory)
    expiry_time = time.time() - _UPLOAD_RETENTION_SECONDS
    for upload in upload_directory.iterdir():
        if upload.stat().st_mtime < expiry_time:
            shutil.rmtree(upload, ignore_errors=True)
