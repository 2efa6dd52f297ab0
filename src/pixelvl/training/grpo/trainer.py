"""TRL's `GRPOTrainer`, which samples through PixelVL's engine and reads each group's prompt once."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn
from trl import GRPOTrainer

from pixelvl.data.examples import Conversation
from pixelvl.data.sampling import SAMPLE_ROW_COUNT
from pixelvl.engine.engine import Engine
from pixelvl.engine.prompts import EncodedPrompt, PromptEncoder
from pixelvl.models.chat.response_parser import ResponseParser, get_stop_token_ids
from pixelvl.models.protocols import Model, Processor
from pixelvl.tasks import Task
from pixelvl.tasks.user_functions import is_function_reference, load_function
from pixelvl.training.grpo.callbacks import DeferCheckpointCallback, EqualRewardsCallback
from pixelvl.training.grpo.config import PixelGRPOConfig
from pixelvl.training.grpo.rewards import (
    TASK_REWARD,
    RewardFunction,
    build_builtin_reward,
    collate_prompts,
    wrap_user_reward,
)
from pixelvl.training.post_training.completion_batch import PromptCompletion
from pixelvl.training.post_training.scoring import score_completions
from pixelvl.training.post_training.trainer import PostTrainingDataset, PostTrainingMixin
from pixelvl.training.task_metrics import TaskEvaluator
from pixelvl.training.trainer_mixin import override_attributes
from pixelvl_core.errors import InputError


class PixelGRPOTrainer(PostTrainingMixin, GRPOTrainer):
    """Trains on prompts of any supported schema. TRL computes the advantages, the loss and the metrics.

    With `beta`, the reference is the model as it is passed, with its adapter if it has one.

    Args:
        model: A loaded model, a directory or a Hub id.
        args: The options.
        train_dataset: A `datasets` dataset. Its rows need answers only for a built-in reward.
        eval_dataset: Held-out rows of the same kind.
        reward_funcs: Functions with TRL's signature. They follow those that `args.reward` names.
        processing_class: The processor. Defaults to the one stored with the model.
        peft_config: An adapter to train, as an alternative to the LoRA options of `args`.
        task: The task that formats the prompts and gives the default reward. It is saved with the model.
        task_evaluator: Adds the task's metrics to each evaluation.
        **kwargs: `callbacks` and `optimizers`, which are passed to `GRPOTrainer`.
    """

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        args: PixelGRPOConfig,
        *,
        train_dataset: PostTrainingDataset,
        eval_dataset: PostTrainingDataset | None = None,
        reward_funcs: RewardFunction | Sequence[RewardFunction] = (),
        processing_class: Processor | None = None,
        peft_config: PeftConfig | None = None,
        task: Task | None = None,
        task_evaluator: TaskEvaluator | None = None,
        **kwargs: Any,
    ) -> None:
        for name in kwargs.keys() - {"callbacks", "optimizers"}:
            raise InputError(f"PixelGRPOTrainer does not support the argument {name}. Remove it.")
        if task is None and (args.task not in (None, "text") or args.schema or args.box_format):
            raise InputError("task, schema and box_format apply only to `pixelvl.training.train`. Remove them.")
        functions: list[Any] = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        if not all(callable(function) and not isinstance(function, nn.Module) for function in functions):
            raise InputError("reward_funcs must be functions. Call a reward model from a function.")
        if functions and args.reward is None:
            args.reward = []
        self.prepare_inputs_and_models(model, args, processing_class, peft_config, train_dataset, task)
        rewards = [*self._build_named_rewards(args), *map(wrap_user_reward, functions)]
        with (
            self.construct_trl_trainer(args, eval_dataset, task_evaluator) as trl_arguments,
            override_attributes(args, beta=0.0),  # otherwise TRL would load a reference of its own
        ):
            super().__init__(reward_funcs=rewards, **trl_arguments, **kwargs)
        self.beta = args.beta
        if self.reference:
            self.ref_model = self.reference.model.to(args.device)
        self.collate_rows = collate_prompts
        self._prompt_encoder = PromptEncoder(self.vlm, self.eos_token_ids, args.num_frames)
        self._generation_counts = Counter[tuple[int, bool]]()  # by the step, and whether the model trains
        period_steps = args.steps_per_generation * args.num_iterations // args.gradient_accumulation_steps
        self.add_callback(DeferCheckpointCallback(max(1, period_steps)))
        self.add_callback(EqualRewardsCallback())

    def _build_named_rewards(self, args: PixelGRPOConfig) -> list[RewardFunction]:
        processor, generation_config = self.vlm.processor, self.vlm.transformers_model.generation_config
        parser = ResponseParser(processor, get_stop_token_ids(processor, generation_config))
        rewards = []
        for name in [TASK_REWARD] if args.reward is None else args.reward:
            if is_function_reference(name):
                rewards.append(wrap_user_reward(load_function(name)))
                continue
            row_keys = (key for pack in islice(self.mixture.iterate_packs(0), SAMPLE_ROW_COUNT) for key in pack)
            sample = (self.mixture.sources[source].rows.get_example(index) for source, index in row_keys)
            rewards.append(build_builtin_reward(name, self.task, sample, parser))
        return rewards

    def describe_run(self) -> list[str]:
        args, weights = self.args, self.reward_weights.tolist()
        terms = [f"{weight:g} x {name}" for weight, name in zip(weights, self.reward_func_names, strict=True)]
        return [
            *super().describe_run(),
            f"Sampling: {args.generation_batch_size // args.num_generations:,} prompts at a time, each with "
            f"{args.num_generations} completions of up to {args.max_completion_length:,} tokens. "
            "Batch sizes count completions",
            f"Reward: {' + '.join(terms)}",
        ]

    def count_tokens(self, inputs: Any) -> int:
        """The completions do not exist yet. TRL logs `num_tokens`."""
        return 0

    def prepare_training(self, checkpoint: Path | None, stack: ExitStack) -> None:
        super().prepare_training(checkpoint, stack)
        self._generation_counts.clear()

    def _tokenize_prompts(self, prompts: list[Conversation]) -> tuple[list[list[int]], list[EncodedPrompt]]:
        """Encode each group's prompt once. TRL keeps the second list aligned with the completions, as `images`."""
        vocabulary_size = self.vlm.config.get_text_config().vocab_size
        placeholder_ids = [
            token_id
            for token_id in self.vlm.family.get_placeholder_ids(self.vlm.processor)
            if token_id < vocabulary_size
        ]
        encoded_prompts: list[EncodedPrompt] = []
        for conversation, group in groupby(prompts):
            prompt = self._prompt_encoder.encode_conversation(conversation)
            # A sampled placeholder would have no image when its completion is scored.
            prompt = replace(prompt, suppressed_token_ids=(*prompt.suppressed_token_ids, *placeholder_ids))
            encoded_prompts += [prompt] * len(list(group))
        return [prompt.token_ids for prompt in encoded_prompts], encoded_prompts

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: list[EncodedPrompt], num_generations: int
    ) -> tuple[list[list[int]], None, None]:
        """Sample one completion for each prompt. A new engine has no prefix from earlier weights."""
        params, seeds = self.args.build_sampling_params(), self._draw_seeds(len(images))
        engine = Engine(self.vlm.model, self.vlm.processor, batch_size=len(images), stop_token_ids=self.eos_token_ids)
        requests = [
            engine.add_request(prompt, replace(params, seed=seed)) for prompt, seed in zip(images, seeds, strict=True)
        ]
        with ExitStack() as stack:
            stack.callback(self.model.train, self.model.training)
            self.model.eval()
            stack.enter_context(self.accelerator.autocast())
            if self._tower_cache is not None:
                stack.enter_context(engine.model.reuse_tower_features(self._tower_cache))
            while engine.unfinished_count:
                engine.step()
        return [list(request.get_completion().token_ids) for request in requests], None, None

    def _draw_seeds(self, count: int) -> list[int]:
        """Return seeds that depend on the step, but not on resuming, evaluations or the number of ranks."""
        key = (self.state.global_step, self.model.training)
        sequence = np.random.SeedSequence([self.args.seed, *map(int, key), self._generation_counts[key]])
        self._generation_counts[key] += 1
        start = self.args.process_index * count
        return sequence.generate_state(start + count, np.uint64)[start:].tolist()

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Sequence[EncodedPrompt] = (),
        sampling_mask: None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Score the last `logits_to_keep` columns of `input_ids`, after the prompts from `_tokenize_prompts`."""
        vlm = self.reference if self.reference and model is self.ref_model else self.vlm
        lengths = attention_mask[:, -logits_to_keep:].sum(1).tolist()
        completions = [
            PromptCompletion(prompt.inputs, tuple(token_ids[:length]))
            for prompt, token_ids, length in zip(images, input_ids[:, -logits_to_keep:].tolist(), lengths, strict=True)
        ]
        statistics = ["entropy"] if compute_entropy else []
        statistics += ["aux_loss"] if compute_aux_loss else []
        options: dict[str, Any] = {"temperature": self.temperature, "wrapper": self.get_wrapper(model)}
        chunk_size, chunks = batch_size or len(completions), []
        for start in range(0, len(completions), chunk_size):
            batch = self.build_completion_batch(vlm, completions[start : start + chunk_size], statistics)
            with self.accelerator.autocast():
                chunks.append(score_completions(vlm, batch, logits_to_keep, statistics=statistics, **options))
        if len(chunks) > 1:  # TRL asks for chunks only without the other two values
            return torch.cat([chunk.log_probs for chunk in chunks]), None, None
        return chunks[0].log_probs, chunks[0].entropy, chunks[0].aux_loss
