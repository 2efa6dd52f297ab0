"""Sets variables of a chat template, as OpenAI-compatible servers do with `chat_template_kwargs`."""

import copy
import json
import re
from collections.abc import Mapping

from jinja2 import Environment

from pixelvl.models.chat.response_format import get_chat_template
from pixelvl.models.chat.thinking import copy_with_thinking_mode, split_thinking_header
from pixelvl.models.protocols import Processor
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import parse_stored_chat_format

TemplateValue = bool | int | str

_RESERVED_NAME = re.compile(r"messages|add_generation_prompt|tools|\w+_token")
_PLAIN_STRING = re.compile(r"[\w .:-]{0,64}", re.ASCII)  # a value becomes part of the template's source


def copy_with_template_variables(processor: Processor, variables: Mapping[str, TemplateValue]) -> Processor:
    """Return a processor whose chat template has these variables set.

    Args:
        processor: The processor, which is not changed.
        variables: `enable_thinking`, or any variable that the template reads.

    Returns:
        A shallow copy, or `processor` itself if there are no variables.

    Raises:
        InputError: If the template does not read a variable, or a string is not a short word or phrase.
    """
    variables = dict(variables)
    thinking = variables.pop("enable_thinking", None)
    if not isinstance(thinking, bool | None):
        raise InputError(f"enable_thinking is {thinking!r:.100}. Use true or false.")
    processor = copy_with_thinking_mode(processor, thinking)
    if not variables:
        return processor
    template, assignments = get_chat_template(processor), ""
    known_names = set() if parse_stored_chat_format(template) else _find_variables(template)
    for name, value in variables.items():
        if name not in known_names or _RESERVED_NAME.fullmatch(name):
            raise InputError(f"The chat template has no variable {name!r:.100} to set. Remove it.")
        if isinstance(value, str) and not _PLAIN_STRING.fullmatch(value):
            raise InputError(f"{name} is {value!r:.100}. Use at most 64 letters, digits, spaces and '_.:-'.")
        assignments += f"{{% set {name} = {json.dumps(value)} %}}"
    processor = copy.copy(processor)
    # The stored thinking mode must stay at the start, so the variables go after it.
    header, body = split_thinking_header(template)
    processor.chat_template = header + assignments + body
    return processor


def _find_variables(template: str) -> set[str]:
    """Return the identifiers in the template's statements and expressions."""
    return {value for _, token_type, value in Environment().lex(template) if token_type == "name"}
