"""PixelVL's state for each loaded model. It is stored in a weak dictionary, so the model stays unmodified."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from pixelvl.models.families import get_model_family
from pixelvl.models.protocols import Model, ModelConfig, Processor, unwrap_adapter
from pixelvl.models.serialization.locations import ModelLocation, locate_model
from pixelvl.models.serialization.pixel_head_files import StockPixelConfig, load_pixel_head, read_pixel_config
from pixelvl.models.serialization.provenance import get_derived_sources
from pixelvl_core.errors import InputError
from pixelvl_core.modeling.pixel_prediction import PixelPredictionMixin
from pixelvl_core.storage.stored_model import record_checkpoint_identity
from tokenization_pixel import PixelCodebook


class PixelState(PixelPredictionMixin):
    """The pixel head, the codebook and the checkpoint identity of a stock model.

    UVU and HaploVL have the same members themselves, so each is its own `PixelState`.

    Attributes:
        stored_fingerprint: The fingerprint of the weights that the model was loaded from.
        stored_revision: Their commit, if they came from the Hub.
    """

    codebook_class = PixelCodebook
    pixel_head_dtype = torch.float32

    def __init__(self, model: Model) -> None:
        self._get_model = weakref.ref(model)
        self.pixel_config = StockPixelConfig()
        self.pixel_head = self.codebook = None
        self.stored_fingerprint: str | None = None
        self.stored_revision: str | None = None

    @property
    def transformers_model(self) -> Model:
        return cast(Model, self._get_model())

    @property
    def config(self) -> ModelConfig:
        return self.transformers_model.config

    @property
    def name_or_path(self) -> str:
        return self.transformers_model.name_or_path

    @property
    def lm_head(self) -> nn.Linear:
        return self.transformers_model.get_output_embeddings()

    def get_pixel_predictor_indices(
        self, input_ids: Tensor, patch_views: Tensor | None = None, **inputs: Any
    ) -> list[Tensor]:
        """The position before a patch predicts it. `patch_views` numbers each token's view from 1."""
        if patch_views is None or not patch_views.any():
            return []
        indices = patch_views.flatten().nonzero()[:, 0]
        row_and_view = torch.stack([indices // patch_views.shape[1], patch_views.flatten()[indices]])
        _, patch_counts = row_and_view.unique_consecutive(dim=1, return_counts=True)
        return list((indices - 1).split(patch_counts.tolist()))


@dataclass
class ModelState:
    """The state that PixelVL associates with one transformers model.

    Attributes:
        location: Where the model, or the adapter on it, was loaded from.
        stock_pixel_state: None for UVU and HaploVL.
        processor: The processor that the model was last trained with, which `push_to_hub` publishes.
        save_options: Arguments for `save_model`, for when `Trainer` calls the model's `save_pretrained`.
    """

    location: ModelLocation | None
    stock_pixel_state: PixelState | None = None
    processor: Processor | None = None
    save_options: dict[str, Any] = field(default_factory=dict)


_states = weakref.WeakKeyDictionary[Model, ModelState]()


def register_model(model: Model, location: ModelLocation | None) -> ModelState:
    """Create the state of a transformers model that was just loaded from `location`, with its stored pixel head."""
    state = _states[model] = ModelState(location)
    if not get_model_family(model.config).is_stock:
        if location is not None:
            model.config.sources = get_derived_sources(location.weights, model.config)
        return state
    pixel_state = state.stock_pixel_state = PixelState(model)
    if location is not None:
        record_checkpoint_identity(pixel_state, location.weights, revision=location.revision)
        pixel_state.pixel_config = read_pixel_config(location)
        load_pixel_head(pixel_state, location)
        if os.path.isdir(model.name_or_path):  # an adapter records this path
            model.name_or_path = os.path.abspath(model.name_or_path)
    return state


def get_model_state(model: Model) -> ModelState:
    """Return the state of `model`. For one that the caller loaded, it is created from the model's `name_or_path`."""
    model = unwrap_adapter(model)
    if model in _states:
        return _states[model]
    location = None
    if get_model_family(model.config).is_stock and model.name_or_path and model.device.type != "meta":
        with suppress(InputError):  # the source may have been removed
            location = locate_model(model.name_or_path, revision=getattr(model.config, "_commit_hash", None))
    return register_model(model, location)


def get_pixel_state(model: Model) -> PixelState:
    """Return the object that holds the pixel head, the codebook and the checkpoint identity of `model`."""
    return get_model_state(model).stock_pixel_state or cast(PixelState, unwrap_adapter(model))


def find_model_location(model: Model) -> ModelLocation | None:
    """Return where `model` was loaded from, or None if that is unknown or has been removed."""
    location = get_model_state(model).location
    if location is None and model.name_or_path:
        with suppress(InputError):
            location = locate_model(model.name_or_path)
    return location
