"""Loads the model that a server answers with, and any adapters that share its weights."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from pixelvl.data.examples import Conversation, Example, FieldUsage
from pixelvl.engine.engine import Engine
from pixelvl.loading import add_stop_tokens, load_for_inference, load_processor, locate_vlm, use_cpu_kernels
from pixelvl.models.chat.thinking import set_thinking_mode
from pixelvl.models.image_options import IMAGE_OPTIONS, set_image_options
from pixelvl.models.model_state import register_model
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.locations import ModelLocation, locate_model
from pixelvl.tasks import Task, load_task
from pixelvl.tasks.example_text import get_question
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location

MAX_DECODED_PIXELS = 50_000_000  # of one request's images together


@dataclass(frozen=True)
class ServedModel:
    """What one value of a request's `model` selects: an engine, and the task that its model was trained for."""

    engine: Engine
    task: Task | None

    def match_task(self, conversation: Conversation) -> tuple[Conversation, Task | None]:
        """Return the conversation to answer, and the task if it asks the task's question.

        A first message that has only media gets the task's prompt.
        """
        if self.task is None or self.task.prompt is None:
            return conversation, self.task
        question = get_question(conversation).strip()
        is_first_turn = all(message["role"] == "system" for message in conversation[:-1])
        if not is_first_turn or question not in ("", self.task.prompt):
            return conversation, None
        example = Example(conversation, FieldUsage("chat", (), ()), has_question=False)
        return self.task.build_prompt(example), self.task


def load_served_models(
    location: Location,
    name: str,
    adapters: Mapping[str, Location],
    loading_options: dict[str, Any],
    **engine_options: Any,
) -> dict[str, ServedModel]:
    """Load a model and its adapters.

    Args:
        location: A model or an adapter. With `adapters`, it is their base.
        name: The name under which it is served.
        adapters: The directory or Hub id for each further name.
        loading_options: For `load_for_inference`.
        **engine_options: For each `Engine`.

    Returns:
        The models by name, starting with `name`.
    """
    location = locate_vlm(location)
    if name in adapters:
        raise InputError(f"An adapter has the base model's name {name!r}. Rename it, or pass --served-name.")
    if adapters and (location.base is not None or loading_options.get("int8")):
        raise InputError("--adapter needs the unchanged base model. Pass that as MODEL, and drop any --int8.")
    adapter_locations = {adapter_name: locate_model(path, location.name) for adapter_name, path in adapters.items()}
    base_model, processor = load_for_inference(location, **loading_options)
    base_model.requires_grad_(False)

    def create_served_model(location: ModelLocation, model: Model, processor: Processor) -> ServedModel:
        engine = Engine(model, processor, max_decoded_pixels=MAX_DECODED_PIXELS, **engine_options)
        return ServedModel(engine, load_task(location, processor))

    served_models = {name: create_served_model(location, base_model, processor)}
    for adapter_name, adapter in adapter_locations.items():
        loaded = _load_adapter_on_shared_weights(base_model, adapter, loading_options)
        served_models[adapter_name] = create_served_model(adapter, *loaded)
    return served_models


def _load_adapter_on_shared_weights(
    base_model: Model, adapter: ModelLocation, loading_options: dict[str, Any]
) -> tuple[Model, Processor]:
    """Each adapter gets its own modules around the base's tensors, so no request switches another's adapter."""
    from pixelvl.models.adapters import load_adapter  # here, so that a full model starts without PEFT

    processor = load_processor(adapter)
    set_image_options(processor, **{name: loading_options.get(name) for name in IMAGE_OPTIONS})
    set_thinking_mode(processor, loading_options.get("thinking"))
    # An adapter may store biases or norms, so only matrices are shared.
    matrices = [weight for weight in base_model.parameters() if weight.ndim > 1]
    versions = [weight._version for weight in matrices]
    model = copy.deepcopy(base_model, {id(weight): nn.Parameter(weight.detach(), False) for weight in matrices})
    register_model(model, adapter)
    add_stop_tokens(model, processor)
    model = load_adapter(model, adapter, trainable=False).get_base_model()
    if versions != [weight._version for weight in matrices]:
        raise InputError(f"The adapter {adapter.name!r} replaces weights of its base. Serve it alone, as MODEL.")
    use_cpu_kernels(model, model.device)
    return model.eval().requires_grad_(False), processor
