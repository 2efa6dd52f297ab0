"""Stores a thinking mode in a chat template, so that every engine that renders the template uses that mode."""

import copy
import json
import re
from collections.abc import Iterable
from contextlib import suppress

from jinja2 import TemplateError

from pixelvl.models.chat.rendering import extract_inline_reasoning
from pixelvl.models.chat.response_format import TemplateProbe, get_chat_template, get_response_format
from pixelvl.models.chat.training_sequences import is_trained
from pixelvl.models.messages import REASONING_FIELD, Conversation
from pixelvl.models.protocols import Processor
from pixelvl_core.errors import InputError

_HEADER = "{%- if enable_thinking is not defined %}{% set enable_thinking = MODE %}{% endif %}"
_HEADER_PATTERN = re.compile(re.escape(_HEADER).replace("MODE", "(true|false)"))
_EFFORT_SWITCH = (
    "{% if reasoning_effort is not defined %}{% set reasoning_effort = 'high' if enable_thinking else 'none' %}"
    "{% endif %}"
)


def get_stored_thinking_mode(processor: Processor) -> bool | None:
    """Return the mode that `set_thinking_mode` stored in the processor's template, if any."""
    header = _HEADER_PATTERN.match(get_chat_template(processor))
    return header[1] == "true" if header else None


def split_thinking_header(template: str) -> tuple[str, str]:
    """Return the statement that stores the template's thinking mode, or an empty string, and the rest."""
    header = _HEADER_PATTERN.match(template)
    return (header[0], template[header.end() :]) if header else ("", template)


def is_thinking(processor: Processor) -> bool:
    """Whether the processor's generation prompt lets the model reason."""
    return get_stored_thinking_mode(processor) is not False and get_response_format(processor).is_thinking


def set_thinking_mode(processor: Processor, thinking: bool | None) -> None:
    """Make `thinking` the default of the template's `enable_thinking` variable.

    Args:
        processor: The processor whose chat template is changed. A template without reasoning stays as it is.
        thinking: Whether the model reasons before it answers. None keeps the template's default.

    Raises:
        InputError: If `thinking` is true and the template has no format for reasoning.
    """
    if thinking is None:
        return
    if not get_response_format(processor).supports_reasoning:
        if thinking:
            raise InputError("thinking is on, but this model's chat template has no thinking mode. Drop --thinking.")
        return
    template = get_chat_template(processor)
    if header := _HEADER_PATTERN.match(template):
        template = template[header.end() :]
    else:
        template = _add_thinking_switch(processor, template)
    template = _HEADER.replace("MODE", json.dumps(thinking)) + template
    is_named = isinstance(processor.chat_template, dict)
    processor.chat_template = processor.chat_template | {"default": template} if is_named else template


def copy_with_thinking_mode(processor: Processor, thinking: bool | None) -> Processor:
    """Return a shallow copy of `processor` in that mode, or `processor` itself if `thinking` is None."""
    if thinking is not None:
        processor = copy.copy(processor)
        set_thinking_mode(processor, thinking)
    return processor


def set_training_thinking_mode(
    processor: Processor, thinking: bool | None, conversations: Iterable[Conversation]
) -> None:
    """Store the mode that a run trains in.

    Args:
        processor: The processor whose chat template is changed.
        thinking: The mode. By default it is on if a conversation has reasoning or the model was trained with it.
        conversations: A sample of the training data.
    """
    if thinking is None and get_response_format(processor).supports_reasoning:
        thinking = bool(get_stored_thinking_mode(processor))
        for conversation in conversations:
            with suppress(InputError):  # the row check reports it
                thinking = thinking or has_reasoning(processor, conversation)
    set_thinking_mode(processor, thinking)


def has_reasoning(processor: Processor, conversation: Conversation) -> bool:
    """Whether a trained answer has reasoning, in its own field or in a block that the template's format can take."""
    response_format = get_response_format(processor)
    return any(
        extract_inline_reasoning(message, response_format).get(REASONING_FIELD)
        for message in conversation
        if is_trained(message)
    )


def require_trainable_reasoning(processor: Processor, conversation: Conversation) -> None:
    """Raise `InputError` if the conversation has reasoning that the processor's template would not train."""
    if is_thinking(processor) or not has_reasoning(processor, conversation):
        return
    if get_response_format(processor).supports_reasoning:
        raise InputError("An answer has reasoning, but thinking is off. Add --thinking, or remove the reasoning.")
    raise InputError(
        "An answer has reasoning, and this model's chat template has no format for it. Start the answer with "
        "<think>...</think> instead, or add --columns ignore=reasoning."
    )


def _add_thinking_switch(processor: Processor, template: str) -> str:
    """Make a template that ignores `enable_thinking` obey it."""
    probe = TemplateProbe(processor.tokenizer, template)
    if probe.render_prompt(enable_thinking=True) != probe.render_prompt(enable_thinking=False):
        return template
    response_format = get_response_format(processor)
    if response_format.prompt_opens_reasoning:  # the prompt then closes the block as well
        reasoning_end = json.dumps(response_format.reasoning_end, ensure_ascii=False)
        condition = "{% if add_generation_prompt and not enable_thinking %}"
        return template.removesuffix("\n") + condition + "{{ " + reasoning_end + " }}{% endif %}"
    try:
        has_effort = probe.render_prompt(reasoning_effort="none") != probe.render_prompt(reasoning_effort="high")
    except TemplateError:
        has_effort = False
    return _EFFORT_SWITCH + template if has_effort else template
