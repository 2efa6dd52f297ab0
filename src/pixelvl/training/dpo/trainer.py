"""TRL's `DPOTrainer`, with shared prompts and a cache of the reference's log-probabilities."""

import copy
import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import gather_object
from peft import PeftConfig
from torch import Tensor, nn
from trl import DPOTrainer

from pixelvl.models.model_state import get_model_state
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.tasks import Task, load_task
from pixelvl.training.dpo.config import PixelDPOConfig
from pixelvl.training.dpo.pairs import EncodedPair, PairCollator
from pixelvl.training.post_training.completion_batch import PromptCompletion
from pixelvl.training.post_training.scoring import CompletionScores, score_completions
from pixelvl.training.post_training.trainer import PostTrainingDataset, PostTrainingMixin
from pixelvl_core.errors import InputError
from pixelvl_core.storage.formats import read_json
from pixelvl_core.tensor_transfer import to_device

REFERENCE_CACHE_NAME = "reference_log_probs.json"


class PixelDPOTrainer(PostTrainingMixin, DPOTrainer):
    """Trains on preference rows of any supported schema. TRL computes the loss and the metrics.

    The reference is the model as it is passed, with its adapter if it has one.

    Args:
        model: A loaded model, a directory or a Hub id.
        args: The options.
        train_dataset: A `datasets` dataset of preference rows.
        eval_dataset: Held-out rows of the same kind.
        processing_class: The processor. Defaults to the one stored with the model.
        peft_config: An adapter to train, as an alternative to the LoRA options of `args`.
        **kwargs: `callbacks` and `optimizers`, which are passed to `DPOTrainer`.
    """

    loss_is_scaled_for_ga = False

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        args: PixelDPOConfig,
        *,
        train_dataset: PostTrainingDataset,
        eval_dataset: PostTrainingDataset | None = None,
        processing_class: Processor | None = None,
        peft_config: PeftConfig | None = None,
        **kwargs: Any,
    ) -> None:
        for name in kwargs.keys() - {"callbacks", "optimizers"}:
            raise InputError(f"PixelDPOTrainer does not support the argument {name}. Remove it.")
        self.prepare_inputs_and_models(model, args, processing_class, peft_config, train_dataset, task=None)
        self._reference = cast(VisionLanguageModel, self.reference)
        with self.construct_trl_trainer(args, eval_dataset, task_evaluator=None) as trl_arguments:
            super().__init__(ref_model=self._reference.model, **trl_arguments, **kwargs)
        # The loader's thread gets its own processor, whose padding a callback cannot change.
        self.collate_rows = PairCollator(replace(self._validator.reader, processor=copy.deepcopy(self.vlm.processor)))
        self.precompute_ref_logps = True  # TRL then reads the reference's values from the batch
        self._reference_log_probs: dict[str, list[float]] = {}  # chosen and rejected, by the pair's digest
        source = get_model_state(self.vlm.model).location
        self._source_task = None if source is None else load_task(source)

    def count_tokens(self, inputs: dict[str, Any]) -> int:
        pairs = inputs["pairs"]
        return sum(pair.prompt["input_ids"].numel() + len(pair.chosen_ids + pair.rejected_ids) for pair in pairs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Call TRL's loss with a function in the model's role, which scores the answers in PixelVL's layout."""
        if return_outputs:
            raise InputError("PixelDPOTrainer computes no logits. Call it without return_outputs.")
        pairs: list[EncodedPair] = inputs["pairs"]
        completions = [PromptCompletion(pair.prompt, pair.chosen_ids) for pair in pairs]
        completions += [PromptCompletion(pair.prompt, pair.rejected_ids) for pair in pairs]
        trl_inputs = _build_trl_inputs(completions, self.args.device)
        if any(pair.digest not in self._reference_log_probs for pair in pairs):
            reference = self._bind_scorer(self._reference, completions, ())
            values = torch.stack(self.compute_ref_log_probs(reference, trl_inputs), 1).tolist()
            new_entries = list(zip((pair.digest for pair in pairs), values, strict=True))
        else:
            new_entries = []
        for digest, log_probs in gather_object(new_entries):  # the next epoch may give a pair to another rank
            self._reference_log_probs.setdefault(digest, log_probs)
        cached = to_device(torch.tensor([self._reference_log_probs[pair.digest] for pair in pairs]), self.args.device)
        trl_inputs["ref_chosen_logps"], trl_inputs["ref_rejected_logps"] = cached.unbind(1)

        statistics = ["entropy", "mean_logits", "is_top1"]
        statistics += ["log_sum_sq_probs"] if self.use_weighting else []
        statistics += ["aux_loss"] if self.aux_loss_enabled else []
        policy = self._bind_scorer(self.vlm, completions, statistics, self.get_wrapper(model))
        return super().compute_loss(policy, trl_inputs)

    def _bind_scorer(
        self,
        vlm: VisionLanguageModel,
        completions: list[PromptCompletion],
        statistics: Sequence[str],
        wrapper: nn.Module | None = None,
    ) -> Callable[..., CompletionScores]:
        def score(*, input_ids: Tensor, **_: object) -> CompletionScores:
            batch = self.build_completion_batch(vlm, completions, statistics)
            with self.accelerator.autocast():
                return score_completions(vlm, batch, input_ids.shape[1] - 1, statistics=statistics, wrapper=wrapper)

        return score

    def prepare_training(self, checkpoint: Path | None, stack: ExitStack) -> None:
        """Restore the cache, since values from other batches would differ in their rounding."""
        super().prepare_training(checkpoint, stack)
        if checkpoint and (checkpoint / REFERENCE_CACHE_NAME).is_file():
            saved = read_json(checkpoint / REFERENCE_CACHE_NAME)
            if saved["ld_alpha"] == self.ld_alpha:
                self._reference_log_probs = saved["log_probs"]

    def save_rank_state(self, checkpoint: Path) -> None:
        super().save_rank_state(checkpoint)
        if self.args.should_save:
            saved = {"ld_alpha": self.ld_alpha, "log_probs": self._reference_log_probs}
            (checkpoint / REFERENCE_CACHE_NAME).write_text(json.dumps(saved))

    def get_saved_task(self) -> Task | None:
        """The pairs are free text, but the result keeps the task that the model was tuned for."""
        return self._source_task


def _build_trl_inputs(completions: list[PromptCompletion], device: torch.device) -> dict[str, Tensor]:
    """Return TRL's batch with each prompt reduced to one column. `attention_mask` only counts the tokens."""
    answers = [torch.tensor([0, *completion.token_ids]) for completion in completions]
    answer_lengths = torch.tensor([len(completion.token_ids) for completion in completions])
    lengths = answer_lengths + torch.tensor([completion.prompt["input_ids"].numel() for completion in completions])
    input_ids = nn.utils.rnn.pad_sequence(answers, batch_first=True)
    columns = torch.arange(input_ids.shape[1])
    inputs = {
        "input_ids": input_ids,
        "completion_mask": ((columns > 0) & (columns <= answer_lengths[:, None])).long(),
        "attention_mask": (torch.arange(int(lengths.max())) < lengths[:, None]).long(),
    }
    return {name: to_device(value, device) for name, value in inputs.items()}
