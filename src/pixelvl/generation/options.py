"""Translates the keyword arguments of `Chat` and `answer_batch`, which are those of `generate`, for the engine."""

from dataclasses import fields
from typing import Any

from pixelvl.engine.sampling_params import REASONING_TOKENS, SamplingParams
from pixelvl_core.errors import InputError

_SHARED_OPTIONS = {"min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
_ENGINE_OPTIONS = {field.name for field in fields(SamplingParams)} - _SHARED_OPTIONS
_NEUTRAL_OPTIONS = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "no_repeat_ngram_size": 0}


def create_sampling_params(options: dict[str, Any], default_answer_tokens: int) -> SamplingParams:
    """Return the settings that `options` describe.

    Args:
        options: Fields of `SamplingParams`, or arguments of `generate`. None means the default. If the engine lacks
            one of them, such as `num_beams`, `generate` itself chooses the tokens.
        default_answer_tokens: The limit without `max_new_tokens`. A response with reasoning then gets more.

    Returns:
        The settings. They are greedy unless `do_sample` or a `temperature` is set.
    """
    options = {
        name: value for name, value in options.items() if value is not None and _NEUTRAL_OPTIONS.get(name) != value
    }
    limits = {"max_new_tokens": default_answer_tokens, "extra_reasoning_tokens": REASONING_TOKENS}
    if "max_new_tokens" in options:
        limits = {"max_new_tokens": options.pop("max_new_tokens")}
    if options.get("num_return_sequences"):
        raise InputError("num_return_sequences is set, but each conversation gets one answer. Repeat the conversation.")
    do_sample = options.pop("do_sample", bool(options.get("temperature")))
    if unknown_names := sorted(options.keys() - _SHARED_OPTIONS - _ENGINE_OPTIONS):
        if engine_names := sorted(name for name in options.keys() & _ENGINE_OPTIONS if options[name]):
            raise InputError(f"{engine_names[0]} cannot be combined with {unknown_names[0]}. Drop one of them.")
        generate_options = {name: value for name, value in options.items() if name not in _ENGINE_OPTIONS}
        return SamplingParams(**limits, generate_options=generate_options | {"do_sample": do_sample})  # type: ignore[arg-type]
    options["temperature"] = options.get("temperature", 1.0) if do_sample else 0.0
    return SamplingParams(**limits | options)  # type: ignore[arg-type]


def pop_stop_token_ids(options: dict[str, Any]) -> list[int] | None:
    """Remove `eos_token_id` from `options`, and return it as a list."""
    stop_ids = options.pop("eos_token_id", None)
    return [stop_ids] if isinstance(stop_ids, int) else stop_ids
