"""Derives PixelVL's chat template from a language model's: it adds images, marks answers and escapes users' text."""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from importlib.resources import files
from typing import TypeAlias

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TokenizersBackend

from pixelvl_core.errors import InputError

# A Unicode noncharacter. Inside a special token it prevents a match, since the normalizer removes it only later.
ESCAPE_CHARACTER = "\ufdd0"
TOKENIZER_LOCK = threading.RLock()  # a tokenizer call may change the backend's settings, which is not thread-safe
ChatSource: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_PROBE = "PIXELVLPROBE"
_RESERVED_TOKEN = re.compile(r"<\|reserved_special_token_\d+\|>")
# Words in the names of turn, media and padding tokens. Templates and processors compose some of these at run time.
_CONTROL_TOKEN_WORDS = re.compile(
    r"(?<![a-z])(?:system|user|assistant|im|turn|utterance|header_id|eot|eom|eos|bos|endoftext|of_text|"
    r"image|img|vision|video|audio|frame|patch|tile|row|pad|mask|unused|reserved)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ChatFormat:
    """The strings between a conversation's messages. An answer's tokens run from `answer_start` to `answer_end`."""

    system_start: str
    system_to_user: str
    first_user_start: str
    user_start: str
    user_end: str
    assistant_start: str
    answer_start: str
    answer_end: str
    after_answer: str
    tight_images: bool = False  # no space between a user's header and a leading image
    after_media: str = ""  # what follows each image and video


def read_chat_format(source: ChatSource, name: str, *, with_media: bool = False) -> ChatFormat:
    """Find a chat format by rendering probe conversations.

    Args:
        source: A tokenizer or a processor. One without a chat template gets a plain "User: ... Assistant: ..." format.
        name: The model's name, for the error message.
        with_media: Whether the template takes lists of parts, and inserts `<image>` itself.

    Returns:
        The strings between the messages.
    """
    if not source.chat_template:
        start = source.bos_token if source.bos_token not in (None, source.eos_token) else ""
        return ChatFormat(
            system_start=f"{start}System: ",
            system_to_user="\nUser: ",
            first_user_start=f"{start}User: ",
            user_start="User: ",
            user_end="\n",
            assistant_start="Assistant:",
            answer_start=" ",
            answer_end=source.eos_token,
            after_answer="\n",
        )
    try:
        chat_format = _probe_chat_format(source, with_media)
        return replace(chat_format, after_media=_find_text_after_image(source)) if with_media else chat_format
    except (TemplateError, ValueError) as error:
        raise InputError(
            f"The chat template of {name!r} does not keep plain system, user and assistant turns in order ({error}). "
            "Copy the model with a simpler chat_template.jinja, or with none."
        ) from error


def _find_text_after_image(source: ChatSource) -> str:
    content = [{"type": "image"}, {"type": "text", "text": _PROBE}]
    text = source.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return text.partition("<image>")[2].partition(_PROBE)[0]


def _probe_chat_format(source: ChatSource, as_parts: bool) -> ChatFormat:
    def render_separators(*roles: str, add_generation_prompt: bool = False) -> list[str]:
        """Return the texts before, between and after the contents of messages with these roles."""
        probes = [f"{_PROBE}{index}" for index in range(len(roles))]
        messages = [
            {"role": role, "content": [{"type": "text", "text": probe}] if as_parts else probe}
            for role, probe in zip(roles, probes, strict=True)
        ]
        text = source.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
        if re.findall(rf"{_PROBE}\d", text) != probes:
            raise ValueError("it drops or moves a message")
        return re.split(rf"{_PROBE}\d", text)

    first_user_start, user_end = render_separators("user")
    _, prompt_ending = render_separators("user", add_generation_prompt=True)
    _, user_to_answer, answer_to_user, _, ending = render_separators("user", "assistant", "user", "assistant")
    system_start, system_to_user, _ = render_separators("system", "user")
    if not (
        prompt_ending.startswith(user_end)
        and user_to_answer.startswith(prompt_ending)
        and answer_to_user.startswith(ending)
    ):
        raise ValueError("a turn's text depends on the turns after it")
    return ChatFormat(
        system_start=system_start,
        system_to_user=system_to_user,
        first_user_start=first_user_start,
        user_start=answer_to_user.removeprefix(ending),
        user_end=user_end,
        assistant_start=prompt_ending.removeprefix(user_end),
        answer_start=user_to_answer.removeprefix(prompt_ending),
        answer_end=ending.rstrip(),
        after_answer=ending.removeprefix(ending.rstrip()),
    )


def create_chat_tokenizer(
    source: TokenizersBackend, chat_format: ChatFormat, new_tokens: Sequence[str], *, use_reserved: bool = False
) -> TokenizersBackend:
    """Copy a tokenizer, with left padding, new special tokens and PixelVL's chat template.

    Args:
        source: The language model's tokenizer.
        chat_format: The format that the template renders.
        new_tokens: The special tokens to add.
        use_reserved: Give new tokens the ids of unused reserved tokens, so that the vocabulary keeps its size.

    Returns:
        A plain `TokenizersBackend`, since the model-specific classes rebuild their normalizer on loading.
    """
    serialized, added_vocabulary = source.backend_tokenizer.to_str(), source.get_added_vocab()
    if use_reserved:
        reserved_tokens = sorted(filter(_RESERVED_TOKEN.fullmatch, added_vocabulary), key=added_vocabulary.get)
        missing_tokens = [token for token in new_tokens if token not in added_vocabulary]
        for reserved_token, new_token in zip(reserved_tokens, missing_tokens, strict=False):
            serialized = serialized.replace(json.dumps(reserved_token), json.dumps(new_token))
    backend = Tokenizer.from_str(serialized)
    control_tokens = {*find_control_tokens(source, "".join(map(str, astuple(chat_format)))), *new_tokens}
    escaped_tokens = [token for token in enable_token_escapes(backend, new_tokens) if token in control_tokens]
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=build_chat_template(chat_format, escaped_tokens),
        padding_side="left",
        model_max_length=source.model_max_length,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **{"pad_token": source.eos_token, **source.special_tokens_map},
    )


def find_control_tokens(tokenizer: PreTrainedTokenizerBase, template: str) -> list[str]:
    """Return the special tokens that mark turns, media or padding.

    These are the tokens that `template` contains, that the tokenizer has a role for, or whose name says so. The other
    special tokens, such as `<|box_start|>`, are part of a message's content.
    """
    named_tokens = set(tokenizer.special_tokens_map.values())
    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return [
        token
        for token in special_tokens
        if token in named_tokens or token in template or _CONTROL_TOKEN_WORDS.search(token)
    ]


def enable_token_escapes(backend: Tokenizer, new_tokens: Sequence[str] = ()) -> list[str]:
    """Make a tokenizer read a special token that contains `ESCAPE_CHARACTER` as plain text.

    Args:
        backend: The tokenizer to modify.
        new_tokens: Special tokens to add.

    Returns:
        All of its special tokens.
    """
    special_tokens = {token.content: token for token in backend.get_added_tokens_decoder().values() if token.special}
    special_tokens |= {content: AddedToken(content) for content in new_tokens}
    backend.add_special_tokens(
        [
            AddedToken(content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for content, token in special_tokens.items()
        ]
    )
    original_normalizers = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE_CHARACTER, ""), *original_normalizers])
    return list(special_tokens)


def build_chat_template(chat_format: ChatFormat, special_tokens: list[str]) -> str:
    """Return the source of a template that renders `chat_format`, and escapes `special_tokens` in messages."""
    values = {"format": asdict(chat_format), "special_tokens": special_tokens}
    header = "".join(
        f"{{%- set {key} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for key, value in values.items()
    )
    return header + files(__package__).joinpath("chat_template.jinja").read_text(encoding="utf-8")


def parse_stored_chat_format(template: str) -> ChatFormat | None:
    """Return the format of a template from `build_chat_template`, or None for any other template."""
    match = re.match(r"\{%- set format = (.*) -%\}\n", template)
    return ChatFormat(**json.loads(match[1])) if match else None


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool = False) -> list[int]:
    """Return the ids of `text`, without the truncation or padding that the tokenizer's last call may have set."""
    with TOKENIZER_LOCK:
        return tokenizer(text, add_special_tokens=add_special_tokens, truncation=False, verbose=False)["input_ids"]
