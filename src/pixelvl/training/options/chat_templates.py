"""Applies `chat_template_path` and `eos_token` to a processor."""

import os
import re
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer

from pixelvl.models.families import get_processor_family
from pixelvl.models.protocols import Processor, Tokenizer
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import (
    ChatFormat,
    build_chat_template,
    find_control_tokens,
    parse_stored_chat_format,
    read_chat_format,
)
from pixelvl_core.pretrained.loading import load_preprocessor

_GENERATION_TAG_PATTERN = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PROBE_CONTENT = [{"type": "image"}, {"type": "text", "text": "Question"}]
_PROBE_CONVERSATION = [
    {"role": "user", "content": _PROBE_CONTENT},
    {"role": "assistant", "content": [{"type": "text", "text": "Answer"}]},
]


def set_chat_template(
    processor: Processor, path: str | None, eos_token: str | None, needs_generation_tags: bool
) -> None:
    """Replace the processor's chat template or its end-of-answer token.

    A template is used unchanged on a stock model, or if it renders images and has any required `generation` tags.
    Any other is rebuilt from its role markers, as `pixelvl init` does with a source model's template.

    Args:
        processor: The processor to modify.
        path: A Jinja file or a model with a chat template. None keeps the processor's.
        eos_token: The token that ends each answer. None keeps the template's.
        needs_generation_tags: Whether the template must have `{% generation %}` tags.
    """
    if path is None and eos_token is None:
        return
    tokenizer = processor.tokenizer
    if eos_token is not None:
        if eos_token not in tokenizer.get_vocab():
            raise InputError(
                f"eos_token is {eos_token!r}, which is not in the model's vocabulary. Use a token that is."
            )
        tokenizer.eos_token = eos_token
    template = processor.chat_template if path is None else _load_template(path, tokenizer)
    renders_images = _renders_images(tokenizer, template)
    chat_format = parse_stored_chat_format(template)
    is_usable = renders_images and (_GENERATION_TAG_PATTERN.search(template) or not needs_generation_tags)
    if chat_format is None and not (is_usable or get_processor_family(processor).accepts_any_chat_template):
        source_tokenizer = copy(tokenizer)
        source_tokenizer.chat_template = template
        chat_format = read_chat_format(source_tokenizer, str(path), with_media=renders_images)
        tight_images = renders_images and chat_format.first_user_start + "<image>" not in _render_probe(
            tokenizer, template
        )
        chat_format = replace(chat_format, tight_images=tight_images)
    if chat_format is not None:
        template = _build_template(chat_format, eos_token, tokenizer)
    elif eos_token and eos_token not in _render_answer_suffix(tokenizer, template):
        raise InputError(
            f"The chat template does not end an answer with the eos_token {eos_token!r}. Add it to the template."
        )
    processor.chat_template = tokenizer.chat_template = template


def _load_template(path: str, tokenizer: Tokenizer) -> str:
    if os.path.isfile(path):
        return Path(path).read_text(encoding="utf-8-sig")
    if path.endswith((".jinja", ".j2")):
        raise InputError(f"chat_template_path {path!r} does not exist. Check the path.")
    source_tokenizer = load_preprocessor(AutoTokenizer, path)
    if not source_tokenizer.chat_template:
        raise InputError(f"chat_template_path {path!r} has no chat template. Pass a chat model or a Jinja file.")
    messages = [{"role": role, "content": "."} for role in ("user", "assistant")]
    text = source_tokenizer.apply_chat_template(messages, tokenize=False)
    extra_tokens = source_tokenizer.get_added_vocab().keys() - tokenizer.get_vocab().keys()
    if missing_tokens := [token for token in extra_tokens if token in text]:
        raise InputError(
            f"The chat template of {path!r} uses {min(missing_tokens)!r}, which is not in the model's vocabulary. "
            "Pass another chat_template_path."
        )
    return source_tokenizer.get_chat_template()


def _render_probe(tokenizer: Tokenizer, template: str) -> str:
    return tokenizer.apply_chat_template(_PROBE_CONVERSATION, chat_template=template, tokenize=False)


def _render_answer_suffix(tokenizer: Tokenizer, template: str) -> str:
    return _render_probe(tokenizer, template).rpartition("Answer")[2]


def _renders_images(tokenizer: Tokenizer, template: str) -> bool:
    with suppress(TemplateError, TypeError):  # a text-only template fails on a list of parts
        return "<image>" in _render_probe(tokenizer, template)
    return False


def _build_template(chat_format: ChatFormat, eos_token: str | None, tokenizer: Tokenizer) -> str:
    control_tokens = find_control_tokens(tokenizer, str(chat_format))
    if eos_token is not None and eos_token not in chat_format.answer_end:
        chat_format = replace(chat_format, answer_end=eos_token)
    return build_chat_template(chat_format, control_tokens)
