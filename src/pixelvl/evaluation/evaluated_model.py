"""The evaluated model, and the settings that its answers depend on."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import torch

from pixelvl.kernels.cpu.int8 import Int8Linear
from pixelvl.loading import load_for_inference
from pixelvl.models.chat.thinking import copy_with_thinking_mode, is_thinking
from pixelvl.models.families import get_model_family
from pixelvl.models.image_options import get_image_options
from pixelvl.models.model_state import find_model_location
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.fingerprints import (
    compute_file_fingerprints,
    compute_processor_fingerprint,
    compute_state_fingerprint,
)
from pixelvl.models.serialization.locations import ModelLocation, locate_model
from pixelvl.tasks import BoxFormat, Task, load_box_format, load_task
from pixelvl.utils.names import get_public_name
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location

ModelSource: TypeAlias = Location | tuple[Model, Processor]


@dataclass(frozen=True)
class EvaluatedModel:
    """A loaded model.

    Attributes:
        settings: The model's name and fingerprints, and the options that change its answers.
        location: Where it was loaded from, if that is known.
    """

    model: Model
    processor: Processor
    settings: dict[str, Any]
    location: ModelLocation | None

    @classmethod
    def load(cls, source: ModelSource, device: torch.device | str, **options: Any) -> Self:
        """Load a model, or wrap a loaded one.

        Args:
            source: A model's or an adapter's location, or a loaded (model, processor).
            device: The device to load onto.
            **options: Arguments for `load_for_inference`. A loaded model takes only `thinking`.

        Returns:
            The model, in evaluation mode.
        """
        options = {name: value for name, value in options.items() if value is not None}
        if isinstance(source, tuple):
            thinking = options.pop("thinking", None)
            if options:
                raise InputError(f"{min(options)} applies on loading. Set it on the model or the processor.")
            model, processor = source[0], copy_with_thinking_mode(source[1], thinking)
            location = find_model_location(model)
            identity = {"model": get_public_name(model.name_or_path), "weights": compute_state_fingerprint(model)}
        else:
            location = locate_model(source, options.pop("base", None), options.pop("allow_different_base", False))
            model, processor = load_for_inference(location, device=device, **options)
            identity = {"model": get_public_name(location), **compute_file_fingerprints(location)}
        settings = {
            "dtype": str(model.dtype).removeprefix("torch."),
            "int8": any(isinstance(module, Int8Linear) for module in model.modules()),
            **get_image_options(processor),
            "thinking": is_thinking(processor),
            "processor": compute_processor_fingerprint(processor),
        }
        return cls(model.eval(), processor, identity | settings, location)

    def load_box_format(self, name: str | None = None) -> BoxFormat:
        """Return the box format `name`, or by default the one that the model writes."""
        if self.location:
            return load_box_format(self.location, self.processor, name)
        family_format_name = get_model_family(self.model.config).get_box_format_name(self.model.config)
        return BoxFormat.from_name(name or family_format_name, self.processor, family_format_name)


def load_saved_task(source: ModelSource, base: Location | None = None) -> Task | None:
    """Return the task that the model was trained for, without loading its weights."""
    location = find_model_location(source[0]) if isinstance(source, tuple) else locate_model(source, base)
    return load_task(location) if location else None
