"""The trainer of stage 1."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pixelvl.kernels.cpu.attention import route_attention
from pixelvl.models.protocols import Processor
from pixelvl.models.serialization.teacher_record import read_teacher_record, write_teacher_record
from pixelvl.training.distillation.interleaving import interleave_source
from pixelvl.training.distillation.student import Student
from pixelvl.training.distillation.teacher import Teacher
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.training.sft.mixture_trainer import MixtureTrainerMixin
from pixelvl.training.trainer_inputs import get_batch
from pixelvl.training.training_data import TrainDataset, as_mixture, build_collator
from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from pixelvl_core.tensor_transfer import to_device

_LOSS_NAMES = ("vision_loss", "feature_loss", "current_token_loss")
# The count that divides each running sum.
_COUNT_BY_METRIC = {"vision_loss": "patches", **dict.fromkeys((*_LOSS_NAMES[1:], "current_token_accuracy"), "tokens")}


class DistillationTrainer(MixtureTrainerMixin):
    """Minimizes L_v + L_feat + L_ctp, each a mean over its targets in the whole step, on all ranks.

    A checkpoint contains only the student, for resuming. `save_model` writes a complete HaploVL.

    Args:
        model: The result of `load_student`.
        args: The options, with `distill` set.
        processing_class: The model's processor.
        train_dataset: A `datasets` dataset, or any sequence or iterable of rows.
        **kwargs: Passed to `Trainer`.
    """

    predicts_next_token = False

    def __init__(
        self,
        model: Student,
        args: PixelSFTConfig,
        *,
        processing_class: Processor,
        train_dataset: TrainDataset,
        **kwargs: Any,
    ) -> None:
        args.configure_for_model(processing_class, model.config)
        args.label_names, args.prediction_loss_only = ["labels"], True
        self.student, self.teacher_name = model, args.teacher or read_teacher_record(model.location)
        self.teacher = Teacher(self.teacher_name, model, processing_class.image_processor)
        self.teacher.vit.to(args.device)
        if args.use_cpu:
            route_attention(model)
            route_attention(self.teacher.vit)
        validator = args.build_validator(processing_class, model.config)
        mixture = as_mixture(train_dataset, validator, args)
        self.teacher.cache = args.create_tower_cache(mixture)
        super().__init__(model, args, build_collator(validator, args), processing_class=processing_class, **kwargs)
        self.train_dataset = train_dataset
        interleaved_mixture = args.create_mixture([interleave_source(source, args.seed) for source in mixture.sources])
        self.set_up_training(interleaved_mixture, (*_COUNT_BY_METRIC, "patches", "tokens"))

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Any]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], None]:
        """Return one step's batches, each with the step's patch count and token count."""
        if batches := list(islice(epoch_iterator, num_batches)):
            rank_counts = torch.stack([self._count_patches_and_tokens(inputs) for inputs in batches]).sum(0)
            step_counts = self.accelerator.reduce(to_device(rank_counts, device), "sum")
            for batch in batches:
                # Ranks average their gradients, so each divides by the mean count.
                batch["divisors"] = step_counts / self.accelerator.num_processes
        return batches, None

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: object = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        batch = get_batch(inputs)
        counts = to_device(self._count_patches_and_tokens(inputs), self.args.device)
        divisors = inputs.pop("divisors", counts).float()
        patch_count, token_count = divisors.where(divisors > 0, 1)
        with self.accelerator.autocast():
            features = self.teacher(batch.inputs)
        sums = model(batch, features)
        loss = sums["vision_loss"] / patch_count + (sums["feature_loss"] + sums["current_token_loss"]) / token_count
        self._running_sums.add_values(model.training, **sums, patches=counts[0], tokens=counts[1])
        return (loss, {}) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        sums = self._running_sums.pop_totals(training := self.model.training)
        terms = {name: sums[name] / sums[count] for name, count in _COUNT_BY_METRIC.items() if sums[count]}
        if terms and "train_runtime" not in logs:
            if "vision_loss" in terms:
                terms["teacher_cosine"] = 1 - terms["vision_loss"]
            terms["temperature"] = self.student.heads.log_temperature.exp().item()
            terms["loss"] = sum(terms.get(name, 0) for name in _LOSS_NAMES)
            logs.update({name if training else f"eval_{name}": value for name, value in terms.items()})
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            directory = Path(output_dir or self.args.output_dir)
            directory.mkdir(parents=True, exist_ok=True)
            self.student.save_full_model(directory)
            self.processing_class.save_pretrained(directory)
            write_teacher_record(directory, self.teacher_name)

    def _count_patches_and_tokens(self, inputs: dict[str, Any]) -> Tensor:
        batch = get_batch(inputs)
        token_count = (batch.require_labels() != IGNORE_INDEX).sum()
        return torch.stack([token_count.new_tensor(len(self.student.find_patch_indices(batch.inputs))), token_count])
