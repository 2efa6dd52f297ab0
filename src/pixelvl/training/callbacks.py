"""Callbacks that validate optimizer steps, and that correct changes made by `Trainer`."""

import copy
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pixelvl.models.protocols import Model
from pixelvl_core.errors import InputError

_SPECIAL_TOKEN_ATTRIBUTES = ("bos_token_id", "eos_token_id", "pad_token_id")


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a `DTensor`, or an ordinary tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class NonFiniteCheckCallback(TrainerCallback):
    """Raises `InputError` on all ranks if a step's loss or gradient norm is not finite.

    On a CPU it raises before the update. On an accelerator it raises at the next logging, evaluation or save step,
    since reading the values would synchronize the device.

    Args:
        accelerator: The trainer's accelerator.
    """

    _step_loss: Tensor
    _first_failure: Tensor

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.on_train_begin()

    def add_loss(self, loss: Tensor) -> None:
        """Add one batch's loss to the current step's."""
        self._step_loss = self._step_loss + loss.detach().float()

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._step_loss = torch.zeros((), device=self.accelerator.device)
        self._first_failure = torch.zeros(3, device=self.accelerator.device)  # step or 0, loss, gradient norm

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: object
    ) -> None:
        loss, self._step_loss = self._step_loss, torch.zeros_like(self._step_loss)
        gradients = [get_local_shard(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
        norm = torch.zeros_like(loss)
        if gradients and not args.fp16:  # float16's gradient scaler skips a step whose gradients overflow
            norm = torch.nn.utils.get_total_norm(gradients).float().to(loss.device)
        values = self.accelerator.reduce(torch.stack([loss, norm]), "sum")
        failure = torch.nn.functional.pad(values, (1, 0), value=state.global_step + 1)
        has_failed_earlier = self._first_failure[0] > 0
        self._first_failure = self._first_failure.where(has_failed_earlier | values.isfinite().all(), failure)
        if self._first_failure.is_cpu:
            self.on_train_end()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if control.should_log or control.should_save or control.should_evaluate:
            self.on_train_end()

    on_epoch_end = on_step_end

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        step, loss, norm = self._first_failure.tolist()
        for name, value in (("loss", loss), ("gradient norm", norm)):
            if not math.isfinite(value):
                raise InputError(f"The {name} is {value} at step {step:.0f}, which was not saved. Lower learning_rate.")


class LearningRateOverrideCallback(TrainerCallback):
    """Makes a resumed run use its configured learning rates instead of those in the checkpoint."""

    def __init__(self) -> None:
        self.configured_rates: list[float | None] = []

    def record_learning_rates(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """Record the rates before `state_dict` replaces them. Pass this to `register_load_state_dict_pre_hook`."""
        current_sizes = [len(group["params"]) for group in optimizer.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if current_sizes != saved_sizes:
            raise InputError(
                f"Optimizer parameter groups differ: the checkpoint has sizes {saved_sizes} and this run has "
                f"{current_sizes}. Use the checkpoint's train_parts, lora_parts and per-part learning rates, or start "
                "a new run with it as --model."
            )
        self.configured_rates = [group.get("initial_lr") for group in optimizer.param_groups]

    def on_train_begin(self, *args: object, optimizer: Optimizer, lr_scheduler: LRScheduler, **kwargs: object) -> None:
        for index, (group, rate) in enumerate(zip(optimizer.param_groups, self.configured_rates, strict=False)):
            saved_rate = group.get("initial_lr")
            if rate is not None and rate != saved_rate:
                group["lr"] *= rate / saved_rate if saved_rate else 0
                lr_scheduler.get_last_lr()[index] = group["lr"]  # `Trainer` logs this list
                group["initial_lr"] = lr_scheduler.base_lrs[index] = rate


class RestoreConfigCallback(TrainerCallback):
    """Restores the `use_cache`, special tokens and generation config that `Trainer` overwrites in a model.

    Args:
        model: The transformers model.
        use_cache: The value that `model.config.use_cache` had before the trainer was constructed, if any.
    """

    def __init__(self, model: Model, use_cache: bool | None) -> None:
        self.model, self.generation_config = model, copy.deepcopy(model.generation_config)
        text_config = model.config.get_text_config()
        self.token_ids = {
            name: getattr(text_config, name) for name in _SPECIAL_TOKEN_ATTRIBUTES if hasattr(text_config, name)
        }
        vars(model.config).pop("use_cache", None)
        if use_cache is not None:
            model.config.use_cache = use_cache

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.model.generation_config = copy.deepcopy(self.generation_config)
        self.model.config.get_text_config().update(self.token_ids)


class DetachTowerInputsCallback(TrainerCallback):
    """Prevents a backward pass through a frozen tower under activation checkpointing.

    `Trainer` makes the tower's embeddings require a gradient, which only reentrant checkpointing needs.

    Args:
        tower_modules: The tower and its submodules.
    """

    def __init__(self, tower_modules: Iterable[nn.Module]) -> None:
        self.tower_models = [module for module in tower_modules if isinstance(module, PreTrainedModel)]
        self.hook_handles: list[RemovableHandle] = []

    def on_train_begin(self, args: TrainingArguments, *other_args: object, **kwargs: object) -> None:
        options = args.activation_checkpointing_kwargs
        if options and options.get("use_reentrant", True):
            return
        for model in self.tower_models:  # `Trainer` has registered its hooks already, so these run after them
            with suppress(NotImplementedError):
                if isinstance(embeddings := model.get_input_embeddings(), nn.Module):
                    self.hook_handles.append(embeddings.register_forward_hook(_detach_leaf))

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        while self.hook_handles:
            self.hook_handles.pop().remove()


def _detach_leaf(module: nn.Module, inputs: object, output: object) -> object:
    return output.detach() if isinstance(output, Tensor) and output.is_leaf else output
