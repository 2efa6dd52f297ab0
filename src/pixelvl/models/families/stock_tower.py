"""Routes the calls of a stock model's vision tower through a `TowerCache`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from pixelvl.models.tower_cache import Grid, TowerCache


class CachedTower(nn.Module):
    """A proxy for `tower` that has its attributes, and whose `forward` calls `run_cached`."""

    def __init__(self, tower: nn.Module, run_cached: Callable[..., ModelOutput]) -> None:
        super().__init__()
        self.tower, self.run_cached = tower, run_cached

    def forward(self, *args: Any, **kwargs: Any) -> ModelOutput:
        return self.run_cached(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        tower = super().__getattr__("tower")
        return tower if name == "tower" else getattr(tower, name)


@contextmanager
def replace_tower(base_model: nn.Module, path: str, run_cached: Callable[..., ModelOutput]) -> Iterator[None]:
    """Within the block, `base_model` calls `run_cached` instead of its submodule at `path`."""
    tower = base_model.get_submodule(path)
    base_model.set_submodule(path, CachedTower(tower, run_cached))
    try:
        yield
    finally:
        base_model.set_submodule(path, tower)


def run_square_view_tower(
    tower: nn.Module, cache: TowerCache, layers: Sequence[int], /, pixel_values: Tensor, **options: Any
) -> ModelOutput:
    """Run a tower that takes a batch of equally sized views, for those that `cache` lacks.

    Args:
        tower: The original tower.
        cache: The features of earlier views.
        layers: The indices of the hidden states that the projector reads, or none if it reads `last_hidden_state`.
        pixel_values: [views, 3, height, width].
        **options: Passed to the tower.

    Returns:
        An output with only those features. Its `hidden_states` is a dictionary by layer index.
    """
    patch_mask = options.pop("patch_attention_mask", None)
    if patch_mask is not None and not patch_mask.all():  # the features then depend on the padding
        return tower(pixel_values, patch_attention_mask=patch_mask, **options)

    def encode_views(views: Sequence[Tensor], grids: Sequence[Grid]) -> Sequence[Tensor]:
        output = tower(torch.stack(list(views)), **options)
        states = [output.hidden_states[layer] for layer in layers] or [output.last_hidden_state]
        return torch.stack(states, 1).unbind()

    grids = [pixel_values.shape[-2:]] * len(pixel_values)
    features = torch.stack(cache.run(encode_views, pixel_values.unbind(), grids))  # [views, layers, patches, hidden]
    states_by_layer = dict(zip(layers, features.unbind(1), strict=False))
    return BaseModelOutputWithPooling(last_hidden_state=features[:, 0], hidden_states=states_by_layer)
