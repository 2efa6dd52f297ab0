"""Runs a fixed batch through transformers' `generate`, for models and options that slots cannot serve."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import BaseStreamer

from pixelvl.engine.request import Request, SampledToken
from pixelvl.engine.sampler import sample_next_tokens
from pixelvl.models.collation import collate_inputs, get_pad_token_id
from pixelvl.models.vision_language_model import VisionLanguageModel

# A published `generation_config.json` may set any of these.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "use_cache": True}
_UNRESTRICTED_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0}


class _TokenRecorder(BaseStreamer):
    """Appends the tokens that `generate` chooses, of which assisted decoding gives several at a time."""

    def __init__(self, requests: Sequence[Request], user_streamer: BaseStreamer | None) -> None:
        self._requests, self._user_streamer, self._has_prompt = requests, user_streamer, False

    def put(self, token_ids: Tensor) -> None:
        if self._has_prompt:  # which `generate` passes first
            for request, row in zip(self._requests, token_ids.view(len(self._requests), -1).tolist(), strict=True):
                request.append_tokens([SampledToken(token_id) for token_id in row])
        self._has_prompt = True
        if self._user_streamer:
            self._user_streamer.put(token_ids)

    def end(self) -> None:
        if self._user_streamer:
            self._user_streamer.end()


def run_static_batch(model: VisionLanguageModel, requests: Sequence[Request]) -> None:
    """Run the requests, which have equal `generate_options`, until all have ended.

    Without such options our sampler chooses each token, so every `SamplingParams` field works as it does in a slot.
    """
    overrides = dict(requests[0].params.generate_options)
    rows = [request.prompt.inputs for request in requests]
    inputs = collate_inputs(rows, get_pad_token_id(model.processor.tokenizer), "left")
    options: dict[str, Any] = _GREEDY | (_UNRESTRICTED_SAMPLING if overrides.get("do_sample") else {}) | overrides
    options |= {
        "max_new_tokens": max(request.token_limit for request in requests),
        "eos_token_id": requests[0].prompt.parser.stop_token_ids,
        "return_dict_in_generate": False,
        "tokenizer": model.processor.tokenizer,
    }
    step_index = 0

    def force_sampled_tokens(token_ids: Tensor, logits: Tensor) -> Tensor:
        """Leave `generate` one token for each request: the next that its grammar forced, or else a new sample."""
        nonlocal step_index
        ready_rows = [
            row
            for row, request in enumerate(requests)
            if len(request.generated) == step_index and not request.is_finished
        ]
        if ready_rows:
            sample_next_tokens([requests[row] for row in ready_rows], logits[ready_rows])
        for row, request in enumerate(requests):
            if not request.is_finished:
                logits[row, request.generated[step_index].token_id] = torch.inf
        step_index += 1
        return logits

    def get_finished_rows(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([request.is_finished for request in requests], device=token_ids.device)

    if options["num_beams"] > 1:  # the best beam is known only at the end
        options["max_new_tokens"] = max(request.expected_token_limit for request in requests)
        prompt_length = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        sequences = model.generate(inputs, **options)[:, prompt_length:].tolist()
        for request, token_ids in zip(requests, sequences, strict=True):
            request.append_tokens([SampledToken(token_id) for token_id in token_ids])
    else:
        options["stopping_criteria"] = [*(overrides.get("stopping_criteria") or ()), get_finished_rows]
        if overrides:
            options["streamer"] = _TokenRecorder(requests, overrides.get("streamer"))
        else:
            options["logits_processor"] = [force_sampled_tokens]
        model.generate(inputs, **options)
    for request in requests:
        request.finish("stop")  # by one of the caller's own criteria
