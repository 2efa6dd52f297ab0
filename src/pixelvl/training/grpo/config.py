"""The options of `PixelGRPOTrainer`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from trl import GRPOConfig

from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.data.screening import RowValidator
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.models.protocols import ModelConfig, Processor
from pixelvl.tasks.user_functions import is_function_reference
from pixelvl.training.grpo.groups import GroupBatchConfig, PromptValidator
from pixelvl.training.grpo.rewards import TASK_REWARD, require_reward_name
from pixelvl.training.post_training.config import PostTrainingConfig
from pixelvl_core.errors import InputError, require_positive_integers

LOSS_TYPES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo")
_COUNT_OPTIONS = (
    *("num_generations", "num_generations_eval", "max_completion_length"),
    *("num_iterations", "generation_batch_size", "steps_per_generation"),
)
_BACKEND_WORDS = ("vllm", "transformers", "ds3", "cache_implementation", "generation_kwargs")


@dataclass
class PixelGRPOConfig(PostTrainingConfig, GRPOConfig):
    """TRL's `GRPOConfig`, with the data, task, part and LoRA options of `PixelSFTConfig`.

    `pixelvl train grpo --help-all` prints them all. An unsupported option raises `InputError`.
    """

    method = "grpo"
    metric_names = ("reward",)
    supported_options = frozenset(
        """
        reward reward_weights multi_objective_aggregation scale_rewards
        num_generations num_generations_eval max_completion_length generation_batch_size steps_per_generation
        temperature top_p top_k min_p repetition_penalty
        beta use_bias_correction_kl num_iterations epsilon epsilon_high delta importance_sampling_level
        sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
        mask_truncated_completions off_policy_mask_threshold top_entropy_quantile disable_dropout
        entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
        log_completions num_completions_to_print log_unique_prompts
        """.split()  # noqa: SIM905
    )
    unsupported_reasons = {
        **{
            option.name: "PixelVL's engine samples the completions."
            for option in fields(GRPOConfig)
            if any(word in option.name for word in _BACKEND_WORDS)
        },
        **dict.fromkeys(("ref_model_mixup_alpha", "ref_model_sync_steps"), "The reference is never updated."),
        "chat_template_kwargs": "Use thinking or chat_template_path.",
        "cast_lm_head_to_fp32": "Set bf16 to false for float32 logits.",
        "max_tool_calling_iterations": "Completions cannot call tools.",
        "log_multimodal": "Only text is logged.",
        "log_completions_hub_repo": "A run uploads nothing.",
        "activation_offloading": "Use activation_checkpointing.",
    }

    reward: list[str] | None = field(
        default=None,
        metadata={
            "help": "`task`, the name of a scorer, or FILE.py:FUNCTION. It may be repeated. The default is `task`.",
            "action": "extend",
        },
    )
    loss_type: str = field(default="dapo", metadata={"help": f"One of: {', '.join(LOSS_TYPES)}."})
    log_multimodal: bool = field(default=False, metadata={"help": "Must stay off: only text is logged."})

    def __post_init__(self: Any) -> None:
        super().__post_init__()
        self.require_choice("scale_rewards", ("group", "batch", "none"))
        generation_period = self.steps_per_generation * self.num_iterations
        accumulation = self.gradient_accumulation_steps
        if generation_period % accumulation and accumulation % generation_period:
            raise InputError(
                f"steps_per_generation times num_iterations is {generation_period}, and gradient_accumulation_steps is "
                f"{accumulation}. Make one a multiple of the other, so that a checkpoint can follow a generation."
            )

    @property
    def has_reference(self) -> bool:
        return self.beta != 0

    @property
    def needs_answers(self) -> bool:
        """Whether a built-in reward is named, or is the default."""
        return not all(map(is_function_reference, [TASK_REWARD] if self.reward is None else self.reward))

    def build_sampling_params(self) -> SamplingParams:
        """Return the engine's settings for one completion, without its seed."""
        return SamplingParams(
            max_new_tokens=self.max_completion_length,
            temperature=self.temperature,
            top_k=self.top_k or 0,
            top_p=self.top_p,
            min_p=self.min_p or 0.0,
            repetition_penalty=self.repetition_penalty,
        )

    def get_global_batch(self, batch_size: int) -> GlobalBatchConfig:
        return GroupBatchConfig(
            **vars(super().get_global_batch(batch_size)),
            num_generations=self.num_generations,
            steps_per_generation=self.steps_per_generation,
            num_iterations=self.num_iterations,
        )

    def get_eval_batch(self) -> GlobalBatchConfig:
        return GroupBatchConfig(
            self.per_device_eval_batch_size,
            world_size=self.world_size,
            num_generations=self.num_generations_eval or self.num_generations,
            fills_last_batch=False,
        )

    def estimate_batch_tokens(self, token_count: int, media_token_count: int) -> tuple[int, int]:
        """Assume that every completion has the maximum length. A batch may have a prompt of each group."""
        batch_size = self.per_device_train_batch_size
        group_count = math.ceil(batch_size * self.steps_per_generation / self.num_generations)
        prompt_fraction = min(1, group_count / batch_size) if self.packing else 1
        token_count = math.ceil(token_count * prompt_fraction) + batch_size * self.max_completion_length
        return token_count, math.ceil(media_token_count * prompt_fraction)

    def build_validator(self, processor: Processor, config: ModelConfig) -> RowValidator:
        validator = super().build_validator(processor, config)
        return validator if self.needs_answers else PromptValidator(**vars(validator))

    def _validate_options(self) -> None:
        super()._validate_options()
        self.require_choice("loss_type", LOSS_TYPES)
        self.require_choice("importance_sampling_level", ("token", "sequence"))
        self.require_choice("multi_objective_aggregation", ("sum_then_normalize", "normalize_then_sum"))
        require_positive_integers(**{name: getattr(self, name) for name in _COUNT_OPTIONS})
        if not 0 < self.temperature < math.inf:
            raise InputError(
                f"temperature is {self.temperature}. Use a number above 0, or a group's samples are equal."
            )
        if not 0 <= self.beta < math.inf:
            raise InputError(f"beta is {self.beta}. Use 0 or more.")
        self.build_sampling_params()
        if isinstance(self.reward, str):
            self.reward = [self.reward]
        for name in self.reward or ():
            require_reward_name(name)
