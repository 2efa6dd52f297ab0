"""Loads configurations and weights, and raises `InputError` instead of leaving any weight uninitialized."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from pixelvl_core.errors import InputError
from pixelvl_core.storage.stored_model import NO_HUB_KERNELS, require_no_missing_keys

Location = str | os.PathLike[str]
ShapeMismatch = tuple[str, Sequence[int], Sequence[int]]  # a weight's name, stored shape and expected shape
NOT_FOUND = "is not a directory, and the Hub did not provide it. Check the name, your network and your login."


def load_config(location: Location, revision: str | None = None) -> PreTrainedConfig:
    """Load a configuration without running remote code.

    Args:
        location: A directory or a Hub id.
        revision: The Hub revision.

    Returns:
        The configuration. Its `dtype` falls back to that of its text configuration.
    """
    try:
        config = AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=False)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        if os.path.isdir(location):
            problem = (
                f"has no config.json that transformers can use ({_get_first_line(error)}). Pass a model's directory."
            )
        else:
            problem = NOT_FOUND
        raise InputError(f"{os.fspath(location)!r} {problem}") from error
    config.dtype = config.dtype or config.get_text_config().dtype  # Qwen3-VL publishes it only there
    return config


def load_pretrained(model_class: Any, location: Location, **kwargs: Any) -> PreTrainedModel:
    """Load a model from safetensors files, and check that they provide every weight in its shape.

    Args:
        model_class: A model class or an auto class.
        location: A directory or a Hub id.
        **kwargs: Passed to `from_pretrained`.

    Returns:
        The model.
    """
    with translate_weight_errors(location):
        # Without `ignore_mismatched_sizes`, a wrong shape is a bare `RuntimeError`. With it, the report lists it.
        options = NO_HUB_KERNELS | kwargs | {"ignore_mismatched_sizes": True}
        model, report = model_class.from_pretrained(location, output_loading_info=True, use_safetensors=True, **options)
    if not kwargs.get("ignore_mismatched_sizes"):
        require_matching_shapes(location, report["mismatched_keys"])
    require_no_missing_keys(location, report["missing_keys"])
    return model


@contextmanager
def translate_weight_errors(location: Location) -> Iterator[None]:
    """Convert an error in reading the weight files at `location` to an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, SafetensorError, JSONDecodeError) as error:
        raise InputError(
            f"Cannot load the weights of {os.fspath(location)!r} ({_get_first_line(error)}). "
            "Copy or download it again. Only safetensors are read."
        ) from error


def require_matching_shapes(location: Location, mismatches: Collection[ShapeMismatch]) -> None:
    """Raise `InputError` if any weight stored at `location` differs in shape from the model's."""
    if mismatches:
        name, stored_shape, expected_shape = min(mismatches)
        raise InputError(
            f"{len(mismatches)} weight(s) of {os.fspath(location)!r} have other shapes than the model's configuration "
            f"gives: {name} is {list(stored_shape)}, and the model expects {list(expected_shape)}. "
            "Use an unchanged checkpoint, and for an adapter the base that it was trained on."
        )


def load_preprocessor(auto_class: Any, location: Location, **kwargs: Any) -> Any:
    """Load a tokenizer or a processor. Raise `InputError` if its files are missing or damaged."""
    problem = f"{os.fspath(location)!r} lacks its tokenizer or processor files, or they are damaged. Save them again."
    try:
        preprocessor = auto_class.from_pretrained(location, trust_remote_code=False, **kwargs)
    except (OSError, ValueError) as error:
        raise InputError(f"{problem} ({_get_first_line(error)})") from error
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    if len(tokenizer) <= len(
        tokenizer.get_added_vocab()
    ):  # without their files, some classes create an empty vocabulary
        raise InputError(problem)
    return preprocessor


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
