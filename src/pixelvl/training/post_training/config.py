"""The options that DPO and GRPO share."""

import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import ClassVar

from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.training.trainer_mixin import override_attributes
from pixelvl_core.errors import InputError

_UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("pixel_supervision", "distill"), "It belongs to pre-training."),
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss"), "Only the completions are scored."),
    **dict.fromkeys(("pack_length", "eval_packing", "pad_to_multiple_of"), "Each batch is packed as a whole."),
    **dict.fromkeys(("fsdp", "fsdp_config", "deepspeed"), "Each rank needs the whole model. Launch with DDP."),
    **dict.fromkeys(
        ("torch_compile", "torch_compile_backend", "torch_compile_mode"), "Each batch would be compiled again."
    ),
    **dict.fromkeys(
        ("use_liger_kernel", "neftune_noise_alpha", "bf16_full_eval", "fp16_full_eval"),
        "The policy would no longer match its reference.",
    ),
    **dict.fromkeys(("include_for_metrics", "batch_eval_metrics"), "Evaluations return no logits."),
    "streaming": "A stream keeps only each row's messages.",
    "auto_find_batch_size": "Lower per_device_train_batch_size instead.",
    "include_num_input_tokens_seen": "The metric num_tokens has that count.",
    "sync_ref_model": "The reference is the model at the start of the run.",
}


@dataclass
class PostTrainingConfig(PixelSFTConfig):
    """The data, model and run options of `PixelSFTConfig`. A subclass also inherits from one of TRL's configs.

    Attributes:
        method: The method's name in a recipe.
        metric_names: The held-out metrics, other than the loss, that `metric_for_best_model` may name.
        supported_options: The options of TRL's config that the trainer obeys. The others must keep their defaults.
        unsupported_reasons: For some of those others, the reason and the alternative.
    """

    method: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]
    supported_options: ClassVar[frozenset[str]]
    unsupported_reasons: ClassVar[Mapping[str, str]]

    learning_rate: float = field(default=1e-6, metadata={"help": "The initial learning rate."})
    tower_cache_gb: float | None = field(
        default=2.0, metadata={"help": "CPU memory for a frozen tower's features. 0 turns the cache off."}
    )

    @property
    def has_reference(self) -> bool:
        """Whether the run keeps a frozen copy of the trainable weights."""
        return True

    def get_eval_batch(self) -> GlobalBatchConfig:
        """Return the split of the held-out rows into batches."""
        raise NotImplementedError

    def estimate_batch_tokens(self, token_count: int, media_token_count: int) -> tuple[int, int]:
        """Return a batch's tokens and media tokens, from those of `per_device_train_batch_size` validated rows."""
        return token_count, media_token_count

    def require_choice(self, name: str, choices: Collection[str]) -> None:
        """Raise `InputError` unless the option `name`, or each item of it, is one of `choices`."""
        value = getattr(self, name)
        for item in value if isinstance(value, list) else [value]:
            if item not in choices:
                raise InputError(f"{name} is {item!r}. Use one of: {', '.join(choices)}.")

    def _validate_options(self) -> None:
        inherited_names = {option.name for option in fields(PixelSFTConfig)}
        reasons = {**_UNSUPPORTED_OPTIONS, **self.unsupported_reasons}
        for option in fields(self):
            is_known = option.name in inherited_names or option.name in self.supported_options
            if is_known and option.name not in reasons:
                continue
            default = option.default if option.default_factory is MISSING else option.default_factory()
            if (value := getattr(self, option.name)) != default:
                reason = reasons.get(option.name, "It is newer than this version of PixelVL.")
                raise InputError(f"{option.name}={value} is not supported by {self.method}. {reason} Remove it.")
        if self.is_sharded or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            raise InputError(f"{self.method} does not run under FSDP or DeepSpeed. Launch with DDP.")
        with override_attributes(self, loss_type="nll"):  # SFT's option of that name has other values
            super()._validate_options()
