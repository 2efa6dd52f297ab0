"""TRL's `SFTTrainer`, with packing and the joint text and image loss."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sized
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import datasets
import torch
from peft import PeftConfig, PeftModel
from peft.helpers import disable_input_dtype_casting
from transformers.integrations.liger import apply_liger_kernel
from transformers.modeling_outputs import CausalLMOutput
from transformers.trainer_utils import EvalLoopOutput
from trl import SFTTrainer

from pixelvl.data.collator import ConversationCollator
from pixelvl.data.data_loader import BatchDict
from pixelvl.data.mixture import MapStyleSource, Mixture
from pixelvl.loading import add_stop_tokens, use_cpu_kernels
from pixelvl.models.batches import Batch
from pixelvl.models.losses import LossOutput
from pixelvl.models.model_state import get_model_state
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.provenance import copy_source_files
from pixelvl.models.serialization.saving import override_saving_methods
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.tasks import Task
from pixelvl.tasks.storage import save_task
from pixelvl.training.callbacks import DetachTowerInputsCallback, RestoreConfigCallback
from pixelvl.training.model_setup import prepare_model_and_processor
from pixelvl.training.parts import select_trainable_parts
from pixelvl.training.pixel_supervision.anchor import Anchor, compute_divergences, get_anchor_mask
from pixelvl.training.pixel_supervision.calibration import calibrate_and_broadcast
from pixelvl.training.pixel_supervision.codebook import prepare_pixel_head, require_same_codebook
from pixelvl.training.pixel_supervision.gradient_angles import compute_gradient_angles
from pixelvl.training.pixel_supervision.targets import add_pixel_labels, balance_rows
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.training.sft.mixture_trainer import MixtureTrainerMixin
from pixelvl.training.task_metrics import TaskEvaluator
from pixelvl.training.trainer_inputs import get_batch, has_typed_batch
from pixelvl.training.trainer_mixin import override_attributes
from pixelvl.training.training_data import (
    TrainDataset,
    as_mixture,
    build_collator,
    build_unvalidated_mixture,
    has_unlabelled_rows,
    sample_dataset,
)
from pixelvl_core.errors import InputError
from pixelvl_core.loss.joint_loss import count_targets
from pixelvl_core.storage.adapter_records import check_base_fingerprint
from pixelvl_core.storage.stored_model import UNSAVED_FINGERPRINT
from pixelvl_core.tensor_transfer import select_masked, to_device
from tokenization_pixel import PixelCodebook

# Each logged metric is the ratio of two running sums.
_METRIC_RATIOS = {
    "text_loss": ("text_loss", "text_targets"),
    "mean_token_accuracy": ("text_correct", "text_targets"),
    **{name: (name, "image_targets") for name in ("image_loss", "frequency_loss")},
    "anchor_loss": ("anchor_loss", "anchor_tokens"),
    "aux_loss": ("aux_loss", "aux_batches"),
    "drift": ("drift", "drift_targets"),
}
_DUMMY_DATASET = {"messages": [[{"role": "user", "content": "."}, {"role": "assistant", "content": "."}]]}


class PixelSFTTrainer(MixtureTrainerMixin, SFTTrainer):
    """Trains on rows of any supported schema, with or without pixel supervision.

    Each loss term is a mean over its targets in the whole step, on all ranks. `SFTTrainer` itself applies the text
    head without calling the model's `forward`, so it cannot train the pixel head.

    Args:
        model: A loaded model, a directory or a Hub id.
        args: The options.
        train_dataset: A `datasets` dataset, or any sequence or iterable of rows.
        processing_class: The processor. Defaults to the one stored with the model.
        peft_config: An adapter to train, as an alternative to the LoRA options of `args`.
        task: The task whose canonical text the rows have. It is saved with the model.
        task_evaluator: Adds the task's metrics to each evaluation.
        **kwargs: Passed to `SFTTrainer`.

    Attributes:
        vlm: The model with its adapter and its processor.
    """

    _host_codebook: PixelCodebook  # a copy on the CPU, which `prepare_batches` creates

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        args: PixelSFTConfig,
        *,
        train_dataset: TrainDataset,
        processing_class: Processor | None = None,
        peft_config: PeftConfig | None = None,
        task: Task | None = None,
        task_evaluator: TaskEvaluator | None = None,
        **kwargs: Any,
    ) -> None:
        if args.distill:
            raise InputError("PixelSFTTrainer does not support distill. Use `train`, or DistillationTrainer.")
        for name in ("compute_loss_func", "formatting_func"):
            if kwargs.get(name):
                raise InputError(f"PixelSFTTrainer computes the loss and formats rows itself. Remove {name}.")
        if task is None and (args.task not in (None, "text") or args.schema or args.box_format):
            raise InputError("task, schema and box_format apply only to `pixelvl.training.train`. Remove them.")
        self.task, self._task_evaluator = task, task_evaluator
        model, processing_class = prepare_model_and_processor(
            model, processing_class, args, kwargs.pop("quantization_config", None)
        )
        self.vlm = VisionLanguageModel(model, processing_class)
        use_cache = getattr(self.vlm.config, "use_cache", None)
        if args.image_loss_weight is not None:
            self.vlm.pixel_state.pixel_config.image_loss_weight = args.image_loss_weight
        args.apply_processor_defaults(processing_class, sample_dataset(train_dataset, args))
        validator = args.build_validator(processing_class, self.vlm.config)
        if kwargs.get("data_collator"):  # it may accept rows that the validator does not
            mixture = build_unvalidated_mixture(train_dataset, args)
        else:
            mixture = as_mixture(train_dataset, validator, args)
            kwargs["data_collator"] = build_collator(validator, args)
        if args.pixel_supervision:
            prepare_pixel_head(self.vlm, args, mixture, build_collator(validator, args))
        # TRL refuses to pack images, and would apply the template again, to the processor alone.
        with override_attributes(args, packing=False, chat_template_path=None, assistant_only_loss=False):
            super().__init__(
                model=model,
                args=args,
                processing_class=processing_class,
                train_dataset=datasets.Dataset.from_dict(_DUMMY_DATASET),  # TRL rejects other schemas
                peft_config=select_trainable_parts(self.vlm, args, peft_config),
                **kwargs,
            )
        self.model_accepts_loss_kwargs = True  # `compute_loss` always divides by the step's target count
        self.vlm = vlm = VisionLanguageModel(override_saving_methods(self.model), processing_class)  # with any adapter
        add_stop_tokens(vlm.transformers_model, processing_class)
        if vlm.family.keeps_source_settings:
            self.add_callback(RestoreConfigCallback(vlm.transformers_model, use_cache))
        if vlm.family.stores_pixel_head_separately and (head := vlm.pixel_state.pixel_head) is not None:
            head.requires_grad_(args.pixel_supervision)
        # bfloat16 would lose small updates. TRL casts a quantized model's trainable weights to it.
        if getattr(vlm.transformers_model, "is_quantized", False) or (isinstance(vlm.model, PeftModel) and args.bf16):
            for parameter in vlm.model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.float()
        get_model_state(self.model).processor = processing_class
        self.train_dataset, self._angles = train_dataset, defaultdict[str, list[float]](list)
        self.set_up_training(mixture, dict.fromkeys(chain(*_METRIC_RATIOS.values())))
        self._configure_backends()
        self._anchor = self._create_anchor()

    def _create_anchor(self) -> Anchor | None:
        """Copy the model if the data has unlabelled images. It runs in `__init__`, before resuming loads weights."""
        if not (self.args.pixel_supervision and isinstance(self.data_collator, ConversationCollator)):
            return None
        eval_datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        eval_mixtures = [Mixture([MapStyleSource(dataset)]) for dataset in eval_datasets if isinstance(dataset, Sized)]
        finder = self.data_collator.finder
        if not any(has_unlabelled_rows(mixture, finder) for mixture in (self.mixture, *eval_mixtures)):
            for name in ("anchor_weight", "anchor_tokens"):
                if self.args.get_non_default_options().get(name):
                    raise InputError(f"{name} applies to unlabelled images, and the data has none. Remove it.")
            return None
        if self.is_deepspeed_enabled or self._loads_on_one_rank():
            raise InputError(
                "Unlabelled images need a full copy of the model on each rank. Use DDP, or FSDP2 without "
                "cpu_ram_efficient_loading."
            )
        dtype = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None
        return Anchor(self.vlm, self.args.device, dtype, share_frozen=not self.is_fsdp_enabled)

    def _loads_on_one_rank(self) -> bool:
        return self.is_fsdp_enabled and bool(self.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading)

    def _configure_backends(self) -> None:
        model, family = self.vlm.transformers_model, self.vlm.family
        use_cpu_kernels(model, self.args.device)
        tower_modules = [module for name, module in model.named_modules() if family.get_part(name) == family.tower]
        self.add_callback(DetachTowerInputsCallback(tower_modules))
        if self.args.use_liger_kernel:  # Liger dispatches on the language model's type, not on the outer model's
            apply_liger_kernel(family.get_language_model(model), self.args.liger_kernel_config)
            self.args.use_liger_kernel = False
        if self.is_fsdp_enabled and not (plugin := self.accelerator.state.fsdp_plugin).transformer_cls_names_to_wrap:
            blocks = family.get_sharded_blocks(model)
            plugin.transformer_cls_names_to_wrap = sorted({type(block).__name__ for block in blocks})

    def prepare_training(self, checkpoint: Path | None, stack: ExitStack) -> None:
        super().prepare_training(checkpoint, stack)
        vlm, pixel_state = self.vlm, self.vlm.pixel_state
        if checkpoint and isinstance(self.model, PeftModel):
            check_base_fingerprint(checkpoint, pixel_state, "Restore it, or start a new run.")
        if not isinstance(self.model, PeftModel):  # a later adapter must not record the loaded weights as its base
            stack.callback(setattr, pixel_state, "stored_fingerprint", UNSAVED_FINGERPRINT)
        if checkpoint:
            require_same_codebook(checkpoint, pixel_state)
        stack.enter_context(vlm.expose_pixel_head())
        if self.args.pixel_supervision:
            self._restore_pixel_head(checkpoint, stack)
        cache = self.args.create_tower_cache(self.mixture)
        if not (self.is_deepspeed_enabled or (self.is_fsdp_enabled and vlm.family.tower_reads_text)):
            cache = stack.enter_context(vlm.reuse_tower_features(cache))
        if self._anchor:
            stack.enter_context(self._anchor.source.reuse_tower_features(cache))
        if self.args.pixel_supervision and self.args.calibration_rows and not checkpoint:
            rows = self.mixture.sample(self.args.calibration_rows)
            calibrate_and_broadcast(vlm, (self.data_collator([row]) for row in rows), self.accelerator)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        with self.vlm.expose_pixel_head():
            return super().create_optimizer(*args, **kwargs)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        with self.vlm.expose_pixel_head():
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._task_evaluator and metric_key_prefix == "eval":
            metrics = self._task_evaluator.evaluate(self.vlm, self.accelerator, self.state.global_step)
            output.metrics.update({f"eval_{name}": value for name, value in metrics.items()})
        return output

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Skip PEFT's cast of each layer's input to float32, which autocast would reverse."""
        with disable_input_dtype_casting(self.model, self.args.has_bfloat16_frozen_weights):
            return super().training_step(*args, **kwargs)

    def _restore_pixel_head(self, checkpoint: Path | None, stack: ExitStack) -> None:
        """Load a stock model's pixel head, which `Trainer` omits on resuming and for `load_best_model_at_end`."""

        def load_best_pixel_head(error_type: type[BaseException] | None, *_: object) -> None:
            best_checkpoint = self.args.load_best_model_at_end and self.state.best_model_checkpoint
            if best_checkpoint and error_type is None and not self.is_fsdp_enabled:
                self.vlm.restore_pixel_head(Path(best_checkpoint))

        if checkpoint:
            self.vlm.restore_pixel_head(checkpoint)
        stack.push(load_best_pixel_head)

    def prepare_batches(self) -> None:
        """Copy the codebook to the CPU, where pixel targets are computed while the device runs the previous step."""
        if self.args.pixel_supervision and not hasattr(self, "_host_codebook"):
            codebook = self.vlm.pixel_state.require_codebook()
            if not codebook.codewords.is_cpu:
                codebook = codebook.from_codewords(codebook.codewords, codebook.counts)
            self._host_codebook = codebook

    def finish_batch(self, batch: BatchDict, epoch: int, *, training: bool) -> BatchDict:
        if self.vlm.family.supports_packing and (positions := self.vlm.compute_position_ids(batch)).ndim > 2:
            batch["position_ids"] = positions  # multimodal positions cannot be computed after packing
        if self.args.pixel_supervision:
            add_pixel_labels(batch, self.vlm.pixel_state, self._host_codebook)
            if training:  # evaluation keeps every target
                fraction, seed = self.args.pixel_target_share, (self.args.seed, epoch)
                balance_rows(batch, self.vlm.pixel_state, self._host_codebook.frequencies, fraction, seed)
        return batch

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with self.vlm.configure_trainer_saving(is_checkpoint=_internal_call):
            super().save_model(output_dir, _internal_call)
        os.makedirs(directory := Path(output_dir or self.args.output_dir), exist_ok=True)
        if self.args.should_save and self.task:
            save_task(self.task, directory)
        if self.args.should_save and self.vlm.transformers_model.name_or_path:  # a checkpoint may be published too
            with suppress(InputError):  # a deleted source must not fail the save
                copy_source_files(self.vlm.transformers_model.name_or_path, directory)

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Any]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], torch.Tensor | int | None]:
        """Return one step's batches and its text target count. Each batch also gets the step's image target count."""
        step_inputs, text_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self.args.pixel_supervision and step_inputs:
            batches = [get_batch(inputs) for inputs in step_inputs]
            batch_counts = [
                (count_targets(cast(torch.Tensor, batch.pixel_labels)), get_anchor_mask(batch).sum())
                for batch in batches
            ]
            rank_counts = to_device(torch.tensor(batch_counts).sum(0), device)
            pixel_count, self._anchor_token_count = self.accelerator.reduce(rank_counts, "sum")
            for inputs in step_inputs:
                inputs["num_pixel_items_in_batch"] = pixel_count
            if self.args.gradient_angle_steps and self.state.global_step % self.args.gradient_angle_steps == 0:
                self.model.train()
                for name, angle in compute_gradient_angles(self.vlm, batches, self.accelerator).items():
                    self._angles[name].append(angle)
        return step_inputs, text_count

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, CausalLMOutput]:
        if self.args.pixel_supervision and not has_typed_batch(inputs) and "pixel_labels" not in inputs:
            add_pixel_labels(inputs, self.vlm.pixel_state)
        batch, training = get_batch(inputs), self.model.training
        anchor_mask, pixel_count = get_anchor_mask(batch), inputs.get("num_pixel_items_in_batch")
        logits_to_keep: Any = 0 if return_outputs else None  # for `compute_metrics` and `predict`
        with self.accelerator.autocast():
            if self._anchor:
                batch, targets = self._anchor.compute_targets(batch, include_labelled=not training)
                logits_to_keep = (targets.positions.roll(-1, 1).any(0) | return_outputs).nonzero()[:, 0]
            elif anchor_mask.any():
                raise InputError(
                    "A source has unlabelled images, but its sampled rows have none. Move them to a separate source."
                )
            output = self.vlm.compute_loss(
                batch,
                wrapper=model,
                text_count=num_items_in_batch,
                pixel_count=pixel_count,
                logits_to_keep=logits_to_keep,
                with_router_loss=self.aux_loss_enabled,
            )
        self._accumulate_metrics(batch, output, num_items_in_batch, pixel_count)
        loss = output.loss
        if self._anchor:
            losses, drifts = compute_divergences(output, logits_to_keep, targets)
            anchor_loss = select_masked(losses, anchor_mask[targets.positions]).sum()
            sums = {
                "anchor_tokens": anchor_mask.sum(),
                "drift": drifts.sum(),
                "drift_targets": targets.is_counted.sum(),
            }
            self._running_sums.add_values(training, anchor_loss=anchor_loss, **sums)
            divisor = self._anchor_token_count if training else anchor_mask.sum()
            loss = loss + self.args.anchor_weight * anchor_loss / divisor.clamp(min=1)
        # Ranks average their gradients, and each has already divided by the count over all ranks.
        loss = loss * (1 if num_items_in_batch is None else self.accelerator.num_processes)
        if output.aux_loss is not None:  # as in TRL, a mean over the step's batches and ranks
            self._running_sums.add_values(training, aux_loss=output.aux_loss, aux_batches=torch.ones(()))
            batch_count = self.current_gradient_accumulation_steps if training and num_items_in_batch is not None else 1
            loss = loss + self.router_aux_loss_coef * output.aux_loss / batch_count
        return (loss, CausalLMOutput(logits=output.logits)) if return_outputs else loss

    def _accumulate_metrics(
        self, batch: Batch, output: LossOutput, text_count: torch.Tensor | int | None, pixel_count: torch.Tensor | None
    ) -> None:
        training, text_targets = self.model.training, count_targets(batch.require_labels())
        text_sum = output.text_loss * (text_targets if text_count is None else text_count)
        self._running_sums.add_values(
            training, text_loss=text_sum, text_correct=output.text_correct, text_targets=text_targets
        )
        if batch.pixel_labels is not None:
            self.prepare_batches()
            codes = batch.pixel_labels[batch.pixel_labels >= 0].cpu()
            image_targets = count_targets(batch.pixel_labels)
            self._running_sums.add_values(
                training,
                image_loss=output.image_loss * (image_targets if pixel_count is None else pixel_count),
                frequency_loss=-self._host_codebook.frequencies[codes].log().sum(),
                image_targets=image_targets,
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        training = self.model.training
        sums = self._running_sums.pop_totals(training)
        terms = {name: sums[total] / sums[count] for name, (total, count) in _METRIC_RATIOS.items() if sums[count]}
        image_weight = self.vlm.pixel_state.pixel_config.image_loss_weight
        if terms:  # replaces `Trainer`'s mean of batch means, which depends on the batch size
            terms["loss"] = terms.get("text_loss", 0) + image_weight * terms.get("image_loss", 0)
            terms["loss"] += self.args.anchor_weight * terms.get("anchor_loss", 0)
            terms["loss"] += self.router_aux_loss_coef * terms.get("aux_loss", 0)
        if training and self._angles:
            logs.update({name: fmean(angles) for name, angles in self._angles.items()})
            self._angles.clear()
        if "train_runtime" not in logs:  # the final entry covers the whole run, and `terms` only its last steps
            self._metrics["train" if training else "eval"].update({name: [value] for name, value in terms.items()})
        super().log(logs, start_time)
