"""The settings that determine a fit's result."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Self

from pixelvl_core.errors import InputError, require_positive


@dataclass(frozen=True)
class FitSettings:
    """The hyperparameters of Algorithm 1. `from_codebook_size` derives the first four.

    Args:
        first_batch: |P0|, the number of patches sampled for the first k-means.
        sample_size: S, the number of patches in each later sample.
        cache_size: alpha, the maximum number of patches that a round clusters.
        tail_threshold: delta. A cluster with fewer members in a sample has all of them cached.
        rounds: T, the maximum number of rounds.
        kmeans_iterations: The number of Lloyd iterations in each k-means.
        tolerance: The centre shift below which the fit stops.
        smallest_side: Images are randomly downscaled to an area of at least this many pixels squared. The default
            covers the input sizes of vision towers.
        components: The number of DCT coefficients that assignment uses, from 16 to 3072.
        backend: The assignment backend, "native" or "faiss".
    """

    first_batch: int
    sample_size: int
    cache_size: int
    tail_threshold: int
    rounds: int = 2
    kmeans_iterations: int = 3
    tolerance: float = 1e-4
    smallest_side: int = 224
    components: int = 64
    backend: str = "native"

    def __post_init__(self) -> None:
        self.validate_values(vars(self))

    @classmethod
    def validate_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Validate a subset of the fields.

        Args:
            values: A mapping from field name to value.

        Returns:
            `values` converted to built-in types, so that they can be serialized as JSON.
        """
        field_types = {field.name: field.type for field in fields(cls)}
        converted = {}
        for name, value in values.items():
            if name not in field_types:
                raise InputError(f"Unknown fit setting {name!r}. Choose from: {', '.join(field_types)}.")
            field_type = field_types[name]
            converted[name] = (
                str(value) if field_type is str else require_positive(name, value, integer=field_type is int)
            )
        if "components" in values and not 16 <= values["components"] <= 3072:
            raise InputError(f"components is {values['components']}. Use 16 to 3072.")
        return converted

    @classmethod
    def from_codebook_size(cls, size: int, patch_count: int, **overrides: Any) -> Self:
        """Scale the default settings to a codebook and its data.

        Args:
            size: The number of codewords that the fit may move.
            patch_count: The number of half-overlapping patches in the images.
            **overrides: Explicit field values. The remaining defaults are derived from them.

        Returns:
            The complete settings.
        """
        default_cache_size = max(4 * size, min(32 * size + 16_384, 4 * patch_count))
        cache_size = overrides.get("cache_size", default_cache_size)
        sample_size = overrides.get("sample_size", max(1, cache_size // 2))
        defaults = {
            "first_batch": max(2 * size, cache_size // 4),
            "sample_size": sample_size,
            "cache_size": cache_size,
            "tail_threshold": max(1, sample_size // (2 * size)),  # half the mean cluster size, as in the paper
        }
        return cls(**defaults | overrides)


def require_seed(seed: object) -> int:
    """Return `seed` as an int. Raise `InputError` unless it is a non-negative integer."""
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise InputError(f"seed is {seed!r}. Use a non-negative integer.")
    return int(seed)
