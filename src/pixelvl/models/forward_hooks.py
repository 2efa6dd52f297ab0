"""Runs the text and pixel heads inside the forward pass of an unmodified model.

DDP and FSDP synchronize and gather only the weights that are used within the call of the module that they wrap. Forward
hooks are the public way to add work to that call.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import nn
from transformers.utils import ModelOutput

from pixelvl.models.protocols import Inputs


class ForwardRequest(NamedTuple):
    """The work to add to one forward pass.

    Attributes:
        get_base_inputs: Returns more arguments for the base model. Wrappers such as DDP never see them, so they may be
            CPU tensors.
        apply_heads: Maps the outputs of the model and of its base model to the result of the call.
    """

    get_base_inputs: Callable[[], Inputs]
    apply_heads: Callable[[ModelOutput, ModelOutput], Any]


class ForwardHooks:
    """Hooks on a model and its base model. They do nothing unless `run_request` is in progress."""

    def __init__(self, model: nn.Module, base_model: nn.Module) -> None:
        self._model, self._base_model = model, base_model
        self._is_registered = False
        self._request: ForwardRequest | None = None
        self._base_output: ModelOutput | None = None

    @contextmanager
    def register_hooks(self) -> Iterator[None]:
        """Keep the hooks within the block. `torch.compile` would trace again for each new registration."""
        if self._is_registered:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(self._base_model.register_forward_pre_hook(self._add_base_inputs, with_kwargs=True))
            stack.enter_context(self._base_model.register_forward_hook(self._store_base_output))
            # FSDP's own hook reshards the weights, so this one runs first.
            stack.enter_context(self._model.register_forward_hook(self._apply_heads, prepend=True))
            self._is_registered = True
            stack.callback(setattr, self, "_is_registered", False)
            yield

    def run_request(self, module: nn.Module, inputs: Inputs, request: ForwardRequest) -> Any:
        """Call `module`, which is the model or a wrapper around it, and return the result of `request.apply_heads`."""
        with self.register_hooks():
            self._request = request
            try:
                return module(**inputs)
            finally:
                self._request = self._base_output = None

    def _add_base_inputs(self, module: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        return None if self._request is None else (args, kwargs | self._request.get_base_inputs())

    def _store_base_output(self, module: nn.Module, args: tuple[Any, ...], output: ModelOutput) -> None:
        if self._request is not None:
            self._base_output = output

    def _apply_heads(self, module: nn.Module, args: tuple[Any, ...], output: ModelOutput) -> Any:
        if self._request is None:
            return None
        return self._request.apply_heads(output, output if self._base_output is None else self._base_output)
