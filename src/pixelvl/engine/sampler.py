"""Chooses the next token of each request from its logits."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from pixelvl.engine.request import Request, SampledToken
from pixelvl_core.errors import InputError

_MIN_TEMPERATURE = 1e-6


def sample_next_tokens(requests: Sequence[Request], logits: Tensor) -> None:
    """Append one token to each request. A request whose grammar fails ends alone.

    Args:
        requests: The requests.
        logits: [requests, vocabulary]. It may be changed.
    """
    logits = logits.float()
    _suppress_tokens(requests, logits)
    for request, row in zip(requests, logits, strict=True):
        try:
            _adjust_logits(request, row)
        except InputError as error:
            request.finish("error", error)
    token_ids = logits.argmax(1)
    for index, request in enumerate(requests):
        if request.params.temperature:
            token_ids[index] = _draw_token(request, logits[index])
    for request, row, token_id in zip(requests, logits, token_ids.tolist(), strict=True):
        token = _score_token(request, row, token_id) if request.params.logprobs else SampledToken(token_id)
        try:
            request.append_tokens([token])
        except InputError as error:
            request.finish("error", error)


def _suppress_tokens(requests: Sequence[Request], logits: Tensor) -> None:
    rows_by_token_ids = defaultdict[tuple[int, ...], list[int]](list)
    for row, request in enumerate(requests):
        token_ids = request.prompt.suppressed_token_ids
        if len(request.generated) < request.params.min_new_tokens and not request.constraint:
            token_ids += tuple(request.prompt.parser.stop_token_ids)
        rows_by_token_ids[token_ids].append(row)
    for token_ids, rows in rows_by_token_ids.items():
        if token_ids:
            logits[torch.tensor(rows)[:, None], torch.tensor(token_ids)] = -torch.inf


def _adjust_logits(request: Request, logits: Tensor) -> None:
    """Apply the request's penalties, bias and grammar to its [vocabulary] logits, in place."""
    params = request.params
    if params.repetition_penalty != 1:
        token_ids = torch.tensor([request.token_ids], device=logits.device)
        logits.copy_(RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(token_ids, logits[None])[0])
    biases = defaultdict(float, params.logit_bias)
    if params.frequency_penalty or params.presence_penalty:
        for token_id, count in Counter(request.generated_ids).items():
            biases[token_id] -= count * params.frequency_penalty + params.presence_penalty
    if biases:
        logits[list(biases)] += logits.new_tensor(list(biases.values()))
    if request.constraint:
        request.constraint.mask_logits(logits)


def _draw_token(request: Request, logits: Tensor) -> Tensor:
    params = request.params
    scores = (logits - logits.max())[None] / max(params.temperature, _MIN_TEMPERATURE)
    if params.top_k:
        scores = TopKLogitsWarper(params.top_k)(None, scores)
    if params.top_p < 1:
        scores = TopPLogitsWarper(params.top_p)(None, scores)
    if params.min_p:
        scores = MinPLogitsWarper(params.min_p)(None, scores)
    # The Gumbel-max trick. Rounding that differs between batches changes its result only in a near tie.
    noise = torch.empty_like(scores).exponential_(generator=request.get_generator(logits.device))
    return (scores - noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_()).argmax()


def _score_token(request: Request, logits: Tensor, token_id: int) -> SampledToken:
    log_probs = logits.log_softmax(0)
    top_log_probs, top_ids = log_probs.topk(request.params.top_logprobs)
    alternatives = zip(top_ids.tolist(), top_log_probs.tolist(), strict=True)
    return SampledToken(token_id, float(log_probs[token_id]), [pair for pair in alternatives if pair[1] > -torch.inf])
