"""The base class of both models: the pixel skip connection, vision feature caching and the format version."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import initialization as init

from pixelvl_core.modeling.configuration import PixelConfig
from pixelvl_core.modeling.pixel_skip import PixelSkip
from pixelvl_core.storage.stored_model import StoredModel


class FeatureCache(Protocol):
    """A cache of vision tower outputs. Its entries are valid only for the weights that computed them."""

    def run(self, encode: Callable[..., Any], views: Sequence[Tensor], grids: Sequence[Any], /) -> list[Tensor]:
        """Return each view's features, calling `encode(views, grids)` for the cache misses."""


class PixelPreTrainedModel(StoredModel):
    """Handles weight initialization, loading and saving for UVU and HaploVL."""

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flex_attn = True
    _can_compile_fullgraph = True
    _tower_cache: FeatureCache | None = None

    def __init__(self, config: PixelConfig) -> None:
        super().__init__(config)
        if config.format_version < 2:  # version 1 has no skip connection, so its weight is initialized to zero
            self._keys_to_ignore_on_load_missing = [r"pixel_skip\.weight$"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, PixelSkip):
            init.zeros_(module.weight)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Load the model with `pixel_skip` frozen, so that a trainer changes the architecture only on request."""
        result = super().from_pretrained(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result  # a tuple with `output_loading_info`
        if model.base_model.pixel_skip is not None:
            model.base_model.pixel_skip.requires_grad_(False)
        return result

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the model and its code in the current format version."""
        self.config.format_version = type(self.config).format_version
        super().save_pretrained(save_directory, *args, **kwargs)

    @property
    def has_frozen_tower(self) -> bool:
        """Whether a view's features are constant during training and independent of the rest of the input."""
        raise NotImplementedError

    @contextmanager
    def reuse_tower_features(self, cache: FeatureCache) -> Iterator[FeatureCache]:
        """Cache the vision tower's outputs within the block: it runs once per view and receives no gradient.

        Args:
            cache: The cache to use, unless an enclosing block has already set one.

        Yields:
            The active cache.
        """
        outer_cache = self._tower_cache
        self._tower_cache = outer_cache or cache
        try:
            yield self._tower_cache
        finally:
            self._tower_cache = outer_cache
