"""Builds the token sequences that train a conversation's answers.

Each answer follows exactly the tokens that inference would give as its prompt. Most conversations need one sequence.
Some templates render an earlier turn differently from the last one, for example without its reasoning block. Such a
turn gets a sequence of its own.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pixelvl.models.chat.rendering import ChatRenderer, compile_token_pattern
from pixelvl.models.messages import REASONING_FIELD, Conversation, Message, count_media
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import TOKENIZER_LOCK

_MARKER_MARGIN = 2  # the number of tokens after a media marker that its expansion may change


@dataclass(frozen=True)
class TrainingSequence:
    """A text for the processor, and the token ids to append to the processor's result.

    Attributes:
        messages: The messages that `text` renders, with their images and videos.
        token_ids: The ids of `text`, with its media markers unexpanded, and then `appended_ids`.
        answer_spans: The `(start, end)` in `token_ids` of each response that this sequence trains.
    """

    messages: Conversation
    text: str
    token_ids: list[int]
    appended_ids: list[int] = field(default_factory=list)
    answer_spans: tuple[tuple[int, int], ...] = ()


def is_trained(message: Message) -> bool:
    """Whether the message is an answer that contributes to the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def build_training_sequences(
    renderer: ChatRenderer, conversation: Conversation, *, splits_at_images: bool = False
) -> list[TrainingSequence]:
    """Split a conversation into the fewest sequences in which each trained answer follows its inference prompt.

    Args:
        renderer: The renderer of the model's chat template.
        conversation: The messages.
        splits_at_images: Start a sequence at each further image, for a processor that encodes an image differently
            once another follows it.

    Returns:
        The sequences, of which the last has every image and video.
    """
    messages = renderer.normalize_conversation(conversation)
    sequences = [_build_turn(renderer, messages, turn) for turn, message in enumerate(messages) if is_trained(message)]
    text = renderer.render_messages(messages, add_generation_prompt=False)
    sequences.append(TrainingSequence(messages, text, renderer.tokenize_text(text)))

    merged: list[TrainingSequence] = []
    for sequence in sequences:
        image_count = count_media(sequence.messages, "image")
        adds_image = bool(merged) and image_count > count_media(merged[-1].messages, "image")
        if merged and _starts_with(sequence.token_ids, merged[-1].token_ids) and not (splits_at_images and adds_image):
            sequence = replace(sequence, answer_spans=merged.pop().answer_spans + sequence.answer_spans)
        merged.append(sequence)
    if is_trained(messages[-1]) and not merged[-1].answer_spans:  # the last turn's own sequence has every message
        merged.pop()
    return merged


def create_answer_mask(renderer: ChatRenderer, sequence: TrainingSequence, input_ids: Tensor) -> Tensor:
    """Locate the sequence's responses in `input_ids`, in which the processor has expanded each media marker."""
    marker_ends = _find_marker_ends(renderer, sequence.text)
    # As a string, a run of ids can be searched for. Each run starts after the last marker or the last response.
    expanded_ids = "".join(map(chr, input_ids.tolist()))
    mask = torch.zeros_like(input_ids, dtype=torch.bool)
    expanded_end = previous_end = 0
    for start, end in sequence.answer_spans:
        marker_end = max((index for index in marker_ends if index <= start), default=0)
        run_start = min(start, max(previous_end, marker_end + _MARKER_MARGIN))
        run = "".join(map(chr, sequence.token_ids[run_start:end]))
        index = expanded_ids.find(run, expanded_end)
        if index < 0:
            raise InputError("The model's processor changes the text of an answer, so it cannot be trained on.")
        expanded_end, previous_end = index + len(run), end
        mask[expanded_end - (end - start) : expanded_end] = True
    return mask


def _build_turn(renderer: ChatRenderer, messages: Conversation, turn: int) -> TrainingSequence:
    """Return the inference prompt of `messages[turn]`, followed by that response."""
    message = messages[turn]
    if any(part["type"] != "text" for part in message["content"]):
        raise InputError("An assistant message holds an image or a video. Move it to a user message.")
    prompt = renderer.render_messages(messages[:turn], add_generation_prompt=True)
    response = renderer.response_format.format_response(message["content"][0]["text"], message.get(REASONING_FIELD))
    prompt_ids, token_ids = renderer.tokenize_text(prompt), renderer.tokenize_text(prompt + response)
    if not _starts_with(token_ids, prompt_ids):  # a token spans the boundary, as "\n\n" can
        token_ids = prompt_ids + renderer.tokenize_text(response)
    span = (len(prompt_ids), len(token_ids))
    return TrainingSequence(messages[:turn], prompt, token_ids, token_ids[len(prompt_ids) :], (span,))


def _find_marker_ends(renderer: ChatRenderer, text: str) -> list[int]:
    """Return the index of the token after each image or video marker in `text`."""
    pattern = compile_token_pattern(frozenset(renderer.processor.all_special_multimodal_tokens))
    tokenizer = renderer.get_processor(text).tokenizer
    with TOKENIZER_LOCK:
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts = torch.tensor(encoding["offset_mapping"])[:, 0]
    return [int((starts < match.end()).sum()) for match in pattern.finditer(text)]


def _starts_with(token_ids: list[int], prefix: list[int]) -> bool:
    return token_ids[: len(prefix)] == prefix
