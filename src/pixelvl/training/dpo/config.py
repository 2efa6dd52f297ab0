"""The options of `PixelDPOTrainer`."""

import math
from dataclasses import dataclass, field

from trl import DPOConfig

from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.data.screening import RowValidator
from pixelvl.models.protocols import ModelConfig, Processor
from pixelvl.training.dpo.pairs import EvenBatchConfig, PreferenceValidator
from pixelvl.training.post_training.config import PostTrainingConfig
from pixelvl_core.errors import InputError

LOSS_TYPES = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
    *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
)
_DIVERGENCE_TYPES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")


@dataclass
class PixelDPOConfig(PostTrainingConfig, DPOConfig):
    """TRL's `DPOConfig`, with the data, part and LoRA options of `PixelSFTConfig`.

    `pixelvl train dpo --help-all` prints them all. An unsupported option raises `InputError`.
    """

    method = "dpo"
    metric_names = ("rewards/accuracies", "rewards/margins")
    supported_options = frozenset(
        (
            *("beta", "loss_weights", "label_smoothing", "ld_alpha", "use_weighting", "discopop_tau"),
            *("f_divergence_type", "f_alpha_divergence_coef", "disable_dropout"),
        )
    )
    unsupported_reasons = {
        **dict.fromkeys(
            ("precompute_ref_log_probs", "precompute_ref_batch_size"),
            "The reference's log-probabilities are always kept from a pair's first batch.",
        ),
        **dict.fromkeys(("ref_model_mixup_alpha", "ref_model_sync_steps"), "The reference is never updated."),
        **dict.fromkeys(("schema", "box_format"), "Both answers are trained as they are written."),
        "eval_generation_rows": "Evaluations score the pairs, and generate nothing.",
    }

    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid"], metadata={"help": f"One or more of: {', '.join(LOSS_TYPES)}."}
    )
    task: str | None = field(default="text", metadata={"help": "Must stay text: answers are trained as written."})

    def get_global_batch(self, batch_size: int) -> GlobalBatchConfig:
        return EvenBatchConfig(**vars(super().get_global_batch(batch_size)))

    def get_eval_batch(self) -> GlobalBatchConfig:
        return EvenBatchConfig(self.per_device_eval_batch_size, world_size=self.world_size)

    def build_validator(self, processor: Processor, config: ModelConfig) -> RowValidator:
        return PreferenceValidator(**vars(super().build_validator(processor, config)))

    def _validate_options(self) -> None:
        super()._validate_options()
        self.require_choice("task", ["text"])
        self.require_choice("loss_type", LOSS_TYPES)
        self.require_choice("f_divergence_type", _DIVERGENCE_TYPES)
        if not 0 < self.beta < math.inf:
            raise InputError(f"beta is {self.beta}. Use a number above 0, such as 0.1.")
