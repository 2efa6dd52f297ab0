"""Translates a processor's chat template for llama.cpp and Ollama."""

import json
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from pixelvl.models.chat.response_format import get_chat_template
from pixelvl.models.protocols import Processor
from pixelvl_core.errors import InputError

_PREVIOUS_TEXT, _TEXT = "PIXELVLPREVIOUS", "PIXELVLTEXT"

# llama.cpp replaces each image with a text marker, `<__media...__>`, before it renders the template. This header turns
# the markers back into image parts, so that the template takes the branches that it took in training.
_LLAMA_CPP_HEADER = """\
{%- set converted = namespace(messages=[], parts=[], text='', marker='') -%}
{%- for message in messages -%}
    {%- if message.role == 'tool' or message.tool_calls or message.reasoning_content or not message.content -%}
        {%- set converted.messages = converted.messages + [message] -%}
    {%- else -%}
        {%- set content = message.content -%}
        {%- set text = content if content is string else content | map(attribute='text') | join -%}
        {%- set converted.parts = [] -%}
        {%- set converted.text = text.split('<__media')[0] -%}
        {%- for piece in text.split('<__media')[1:] -%}
            {%- if '__>' in piece -%}
                {%- set text_parts = [{'type': 'text', 'text': converted.text}] if converted.text else [] -%}
                {%- set converted.parts = converted.parts + text_parts + [{'type': 'image'}] -%}
                {%- set converted.marker = '<__media' + piece.split('__>')[0] + '__>' -%}
                {%- set converted.text = piece.split('__>')[1:] | join('__>') -%}
            {%- else -%}
                {%- set converted.text = converted.text + '<__media' + piece -%}
            {%- endif -%}
        {%- endfor -%}
        {%- if converted.text -%}
            {%- set converted.parts = converted.parts + [{'type': 'text', 'text': converted.text}] -%}
        {%- endif -%}
        {%- set converted.messages = converted.messages + [{'role': message.role, 'content': converted.parts}] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = converted.messages -%}
"""


@dataclass(frozen=True)
class ImageFormat:
    """How an image appears in a rendered prompt.

    Attributes:
        placeholder: The template's special tokens for an image. llama.cpp adds its own around the image's features.
        separator: Text to put on both sides of an image.
    """

    placeholder: str
    separator: str


def get_image_format(processor: Processor, separator: str) -> ImageFormat:
    """Return the image format of the processor's template, which must write a placeholder for an image."""
    header = _render_turn_header(processor, None, "user", has_image=True)
    text_header = _render_turn_header(processor, None, "user", has_image=False)
    placeholder = header.removeprefix(text_header.rstrip()).strip()
    if not placeholder:
        raise InputError("Its chat template writes no placeholder for an image. Use --format transformers.")
    return ImageFormat(placeholder, separator)


def build_llama_cpp_template(processor: Processor, image_format: ImageFormat) -> str:
    """Return the processor's Jinja template, wrapped so that llama.cpp renders the same prompts with it."""
    # Jinja drops one trailing newline of a template, but would keep it inside the block.
    template = get_chat_template(processor).removesuffix("\n")
    placeholder, separator = _quote(image_format.placeholder), _quote(image_format.separator)
    replaced = f"rendered_prompt | replace({placeholder}, {separator} + converted.marker + {separator})"
    return (
        f"{_LLAMA_CPP_HEADER}{{%- set rendered_prompt %}}{template}{{% endset -%}}\n"
        f"{{{{- ({replaced}) if converted.marker else rendered_prompt -}}}}\n"
    )


def build_ollama_template(processor: Processor, image_format: ImageFormat) -> str:
    """Return a Go template for text and images. Ollama starts a message's content with `[img-N]` for each image.

    The text before a message depends on the previous role too: a template may add a default system prompt, or merge
    the system prompt into the first user message.
    """
    branches = []
    role_pairs = [(None, "system"), (None, "user"), ("system", "user"), ("user", "assistant"), ("assistant", "user")]
    for previous_role, role in role_pairs:
        condition = f"and (eq $previous {_quote(previous_role or 'start')}) (eq .Role {_quote(role)})"
        try:
            branch = _build_ollama_message(processor, image_format, previous_role, role)
        except TemplateError:  # the template refuses system messages
            continue
        branches.append(f"if {condition} }}}}{branch}\n")
    generation_prompt = _render_messages(processor, [_create_message("user", _TEXT)]).partition(_TEXT)[2]
    return (
        '{{- $previous := "start" }}{{ range .Messages }}\n'
        f"{{{{- {'{{- else '.join(branches)}"
        "{{- else }}{{ .Content }}{{ end }}{{ $previous = .Role }}\n"
        f"{{{{- end }}}}{_format_go_text(generation_prompt)}"
    )


def _build_ollama_message(processor: Processor, image_format: ImageFormat, previous_role: str | None, role: str) -> str:
    text_message = _format_go_text(_render_turn_header(processor, previous_role, role, False)) + "{{ .Content }}"
    if role != "user":
        return text_message
    before_image, _, after_image = _render_turn_header(processor, previous_role, role, True).partition(
        image_format.placeholder
    )
    # Ollama's template functions cannot search a string. `[img-0]` to `[img-9]` are 7 bytes long.
    image_message = (
        f"{_format_go_text(before_image + image_format.separator)}{{{{ slice .Content 0 7 }}}}"
        f"{_format_go_text(image_format.separator + after_image)}{{{{ slice .Content 7 }}}}"
    )
    if not (image_format.separator or after_image):
        image_message = _format_go_text(before_image) + "{{ .Content }}"
    return f'{{{{ if eq (printf "%.5s" .Content) "[img-" }}}}{image_message}{{{{ else }}}}{text_message}{{{{ end }}}}'


def _render_turn_header(processor: Processor, previous_role: str | None, role: str, has_image: bool) -> str:
    """Return the text between the previous message's text, or the prompt's start, and the text of a `role` message."""
    messages = [_create_message(role, _TEXT, has_image)]
    if previous_role is not None:
        messages.insert(0, _create_message(previous_role, _PREVIOUS_TEXT))
    if previous_role == "assistant":
        messages.insert(0, _create_message("user", "?"))
    if role != "user":
        messages.append(_create_message("user", "?"))
    header = _render_messages(processor, messages).partition(_TEXT)[0].rpartition(_PREVIOUS_TEXT)[2]
    tokenizer = processor.tokenizer
    engine_adds_bos = tokenizer.bos_token and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    return header.removeprefix(tokenizer.bos_token or "") if engine_adds_bos and previous_role is None else header


def _render_messages(processor: Processor, messages: list[dict[str, Any]]) -> str:
    return processor.tokenizer.apply_chat_template(
        messages, chat_template=get_chat_template(processor), tokenize=False, add_generation_prompt=True
    )


def _create_message(role: str, text: str, has_image: bool = False) -> dict[str, Any]:
    images = [{"type": "image"}] if has_image else []
    return {"role": role, "content": [*images, {"type": "text", "text": text}]}


def _quote(text: str) -> str:
    """Return a string literal that is valid in Jinja and in Go."""
    return json.dumps(text, ensure_ascii=False)


def _format_go_text(text: str) -> str:
    return f"{{{{ {_quote(text)} }}}}" if text else ""
