"""Validates, batches and encodes preference pairs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
import xxhash

from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.data.examples import Example, Preference
from pixelvl.data.messages import build_text_part, get_parts
from pixelvl.data.mixture import Pack
from pixelvl.data.parsing import RowParser
from pixelvl.data.row_sizes import RowReader
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.screening import RowValidator
from pixelvl.models.chat.thinking import require_trainable_reasoning
from pixelvl.models.protocols import Inputs
from pixelvl.training.post_training.example_batches import RowHandle
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import encode_text

Message = dict[str, Any]

_PROBE_QUESTION = {"role": "user", "content": [build_text_part(".")]}


def get_answers(example: Example) -> tuple[Message, Message]:
    """Return the chosen and the rejected message, or raise `InputError` if the example is not such a pair."""
    if not isinstance(example.annotation, Preference):
        raise InputError(
            "The row has no rejected answer. DPO needs the fields `chosen` and `rejected`: add them, or name them "
            "with --columns chosen=NAME rejected=NAME."
        )
    for name, messages in (("chosen", example.completion), ("rejected", example.annotation.rejected)):
        if len(messages) != 1 or len(get_parts(messages, "text")) != len(messages[0]["content"]):
            raise InputError(f"The {name} answer is not one assistant message of text. Move the rest to the prompt.")
    return example.completion[0], example.annotation.rejected[0]


class PreferenceValidator(RowValidator):
    """Accepts only preference rows. A row's length and checksum cover its prompt and both of its answers."""

    def _parse_row(self, parser: RowParser, row: Any) -> Example:
        example = super()._parse_row(parser, row)
        chosen, rejected = get_answers(example)
        require_trainable_reasoning(self.reader.processor, [*example.prompt, rejected])
        both_answers = chosen | {"content": [*chosen["content"], build_text_part("\n"), *rejected["content"]]}
        return replace(example, messages=[*example.prompt, both_answers])

    def _compute_cache_key(self, source: Rows) -> str | None:
        key = super()._compute_cache_key(source)
        return key and compute_fingerprint([key, "preference"])


class EvenBatchConfig(GlobalBatchConfig):
    """Fills an incomplete step with its own first rows until its batches have one size, which TRL's metrics require."""

    def iterate_batches(self, packs: Iterator[Pack], rank: int) -> Iterator[list[Any]]:
        batch_count = self.accumulation_steps * self.world_size
        while step_packs := list(islice(packs, self.size)):
            even_size = math.ceil(len(step_packs) / batch_count) * batch_count
            if len(step_packs) == self.size or not self.drop_last:
                yield from super().iterate_batches(islice(cycle(step_packs), even_size), rank)


@dataclass(frozen=True)
class EncodedPair:
    """A prompt's inputs, the token ids of its two answers, and a digest of all three."""

    prompt: Inputs
    chosen_ids: tuple[int, ...]
    rejected_ids: tuple[int, ...]
    digest: str


class PairCollator:
    """Encodes each pair's images and prompt once. An answer has the same tokens as under TRL.

    Args:
        reader: Decodes media for the model's processor.
    """

    def __init__(self, reader: RowReader) -> None:
        self.reader = reader
        # TRL also scores what the template writes after the end token, which is usually a newline.
        answer = {"role": "assistant", "content": [build_text_part(".")]}
        end_token_id = self._encode_response(answer)[-1]
        text = reader.processor.apply_chat_template([_PROBE_QUESTION, answer])
        token_ids = encode_text(reader.processor.tokenizer, text)
        self._trailing_ids: list[int] = []
        if end_token_id in token_ids:
            self._trailing_ids = token_ids[len(token_ids) - token_ids[::-1].index(end_token_id) :]

    def __call__(self, rows: list[RowHandle]) -> dict[str, list[EncodedPair]]:
        return {"pairs": [self._encode_pair(row.parse_example()) for row in rows]}

    def _encode_pair(self, example: Example) -> EncodedPair:
        reader = self.reader
        prompt = reader.family.encode_prompt(reader.processor, reader.decode_media(example.prompt)).inputs
        chosen_ids, rejected_ids = (
            (*self._encode_response(answer), *self._trailing_ids) for answer in get_answers(example)
        )
        digest = xxhash.xxh3_128(repr((chosen_ids, rejected_ids)).encode())
        for value in prompt.values():
            is_tensor = isinstance(value, torch.Tensor)
            digest.update(value.contiguous().view(torch.uint8).numpy().data if is_tensor else repr(value).encode())
        return EncodedPair(prompt, chosen_ids, rejected_ids, digest.hexdigest())

    def _encode_response(self, answer: Message) -> list[int]:
        """Return the ids up to the end token. They do not depend on the question, so no image is processed again."""
        sequence = self.reader.family.encode_answers(self.reader.processor, [_PROBE_QUESTION, answer])[0]
        return sequence.inputs["input_ids"][0, sequence.answer_mask].tolist()
