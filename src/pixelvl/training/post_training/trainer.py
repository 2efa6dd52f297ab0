"""The base of the DPO and GRPO trainers."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import set_seed
from transformers.trainer_utils import EvalLoopOutput

from pixelvl.data.data_loader import GlobalBatchConfig, StepDataLoader
from pixelvl.data.mixture import MapStyleSource, Mixture
from pixelvl.data.screening import RowValidator
from pixelvl.loading import add_stop_tokens, use_cpu_kernels
from pixelvl.models.model_state import get_model_state
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.provenance import copy_source_files
from pixelvl.models.serialization.saving import override_saving_methods
from pixelvl.models.tower_cache import TowerCache
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.tasks import Task
from pixelvl.tasks.storage import save_task
from pixelvl.training.callbacks import DetachTowerInputsCallback, RestoreConfigCallback
from pixelvl.training.model_setup import prepare_model_and_processor
from pixelvl.training.parts import select_trainable_parts
from pixelvl.training.post_training.completion_batch import (
    CompletionBatch,
    PromptCompletion,
    build_separate_batch,
    build_shared_batch,
    enable_shared_prompts,
)
from pixelvl.training.post_training.config import PostTrainingConfig
from pixelvl.training.post_training.example_batches import ExampleBatches, RowHandle
from pixelvl.training.sft.mixture_trainer import MixtureTrainerMixin
from pixelvl.training.task_metrics import TaskEvaluator
from pixelvl.training.task_setup import format_source
from pixelvl.training.training_data import open_sources, sample_dataset, select_eval_rows
from pixelvl_core.errors import InputError
from pixelvl_core.storage.adapter_records import check_base_fingerprint
from pixelvl_core.storage.stored_model import UNSAVED_FINGERPRINT

PostTrainingDataset: TypeAlias = datasets.Dataset | Mixture

# TRL's constructors inspect one row. Its `images` key keeps them from tokenizing the dataset.
_DUMMY_DATASET = {"prompt": [[{"role": "user", "content": "."}]], "images": [[]]}


class PostTrainingMixin(MixtureTrainerMixin):
    """Gives one of TRL's trainers PixelVL's data, parts, tower cache, reference and saving.

    A subclass calls `prepare_inputs_and_models`, then TRL's constructor within `construct_trl_trainer`.

    Attributes:
        vlm: The policy, with its adapter and its processor.
        reference: A frozen copy of the policy before training, if the loss needs one.
        task: The task whose prompt and answer format the rows get.
    """

    collate_rows: Callable[[list[RowHandle]], Any]
    eval_dataset: PostTrainingDataset | None
    _tower_cache: TowerCache | None = None  # set while training with a frozen tower

    def prepare_inputs_and_models(
        self,
        model_or_path: Model | str | os.PathLike[str],
        args: PostTrainingConfig,
        processor: Processor | None,
        peft_config: PeftConfig | None,
        train_dataset: PostTrainingDataset,
        task: Task | None,
    ) -> None:
        """Set `vlm`, `reference`, `task` and `mixture`. It runs before resuming loads any weights."""
        model, processor = prepare_model_and_processor(model_or_path, processor, args, None)
        args.apply_processor_defaults(processor, sample_dataset(train_dataset, args))
        self.task, self._validator = task, args.build_validator(processor, model.config)
        self.mixture = _build_mixture(train_dataset, self._validator, args, task, training=True)

        add_stop_tokens(VisionLanguageModel(model, processor).transformers_model, processor)
        if isinstance(model, PeftModel) and not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The adapter is frozen. Load it with `load_model(..., trainable_adapter=True)`.")
        if peft_config := select_trainable_parts(VisionLanguageModel(model, processor), args, peft_config):
            if isinstance(model, PeftModel):
                raise InputError("The model already has an adapter. Remove peft_config, or merge the adapter first.")
            set_seed(args.seed)  # the adapter's initialization is random
            model = get_peft_model(model, peft_config)
        self.vlm = vlm = VisionLanguageModel(override_saving_methods(model), processor)
        get_model_state(model).processor = processor
        if vlm.family.stores_pixel_head_separately and (head := vlm.pixel_state.pixel_head) is not None:
            head.requires_grad_(False)
        use_cpu_kernels(vlm.transformers_model, args.device)
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        self.reference = vlm.create_frozen_copy(dtype, share_frozen=True) if args.has_reference else None

    @contextmanager
    def construct_trl_trainer(
        self, args: PostTrainingConfig, eval_dataset: PostTrainingDataset | None, task_evaluator: TaskEvaluator | None
    ) -> Iterator[dict[str, Any]]:
        """Yield the arguments for TRL's constructor, and complete the trainer after the block."""
        vlm, dummy_dataset = self.vlm, datasets.Dataset.from_dict(_DUMMY_DATASET)
        model = vlm.transformers_model
        use_cache = getattr(vlm.config, "use_cache", None)
        try:
            yield {
                "model": vlm.model,
                "args": args,
                "processing_class": vlm.processor,
                "train_dataset": dummy_dataset,
                "eval_dataset": None if eval_dataset is None else dummy_dataset,
            }
        except (ValueError, NotImplementedError) as error:  # TRL's checks of its options
            raise InputError(str(error)) from error
        self.train_dataset, self._task_evaluator = self.mixture, task_evaluator
        if eval_dataset is not None:
            self.eval_dataset = _build_mixture(eval_dataset, self._validator, args, self.task, training=False)
        if getattr(model, "is_quantized", False) or (isinstance(vlm.model, PeftModel) and args.bf16):
            for parameter in model.parameters():
                if parameter.requires_grad:  # bfloat16 would lose small updates
                    parameter.data = parameter.data.float()
        if vlm.family.keeps_source_settings:
            self.add_callback(RestoreConfigCallback(model, use_cache))
        tower = [module for name, module in model.named_modules() if vlm.family.get_part(name) == vlm.family.tower]
        self.add_callback(DetachTowerInputsCallback(tower))
        self.set_up_training(self.mixture, sum_names=())

    def build_completion_batch(
        self, vlm: VisionLanguageModel, completions: Sequence[PromptCompletion], statistics: Collection[str] = ()
    ) -> CompletionBatch:
        """Return the cheapest exact layout. The load-balancing loss counts a prompt once for each completion."""
        if self.args.packing and "aux_loss" not in statistics and enable_shared_prompts(vlm):
            return build_shared_batch(vlm, completions)
        return build_separate_batch(vlm, completions, packing=self.args.packing)

    def prepare_training(self, checkpoint: Path | None, stack: ExitStack) -> None:
        super().prepare_training(checkpoint, stack)
        vlm = self.vlm
        if not isinstance(vlm.model, PeftModel):  # a later adapter must not record the loaded weights as its base
            stack.callback(setattr, vlm.pixel_state, "stored_fingerprint", UNSAVED_FINGERPRINT)
        elif checkpoint:
            check_base_fingerprint(checkpoint, vlm.pixel_state, "Restore it, or start a new run.")
        cache = self.args.create_tower_cache(self.mixture)
        if vlm.family.can_reuse_tower_features(vlm.transformers_model.base_model, cache):
            self._tower_cache = stack.enter_context(vlm.reuse_tower_features(cache))
            stack.callback(setattr, self, "_tower_cache", None)
            if self.reference:
                stack.enter_context(self.reference.reuse_tower_features(cache))

    def get_eval_dataloader(self, eval_dataset: PostTrainingDataset | None = None) -> StepDataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("There is nothing to evaluate on. Pass eval_dataset.")
        mixture = _build_mixture(dataset, self._validator, self.args, self.task, training=False)
        return self._build_data_loader(mixture, self.args.get_eval_batch(), self.args.packing, training=False)

    def _build_data_loader(
        self, mixture: Mixture, global_batch: GlobalBatchConfig, packing: bool, *, training: bool
    ) -> StepDataLoader:
        loader = super()._build_data_loader(mixture, global_batch, packing, training=training)
        loader.collated_batches = ExampleBatches(mixture, self.collate_rows)
        loader.convert_batch = lambda batch: batch  # the layout depends on the model that reads it
        return loader

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._task_evaluator and metric_key_prefix == "eval":
            metrics = self._task_evaluator.evaluate(self.vlm, self.accelerator, self.state.global_step)
            output.metrics.update({f"eval_{name}": value for name, value in metrics.items()})
        return output

    def get_wrapper(self, model: nn.Module) -> nn.Module | None:
        """Return `model` if it is the DDP module around the policy."""
        return model if getattr(model, "module", None) is self.vlm.model else None

    def get_saved_task(self) -> Task | None:
        """Return the task to save with the model."""
        return self.task

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with self.vlm.configure_trainer_saving(is_checkpoint=_internal_call):
            super().save_model(output_dir, _internal_call)
        if not self.args.should_save:
            return
        directory = Path(output_dir or self.args.output_dir)
        if task := self.get_saved_task():
            save_task(task, directory)
        if source := self.vlm.transformers_model.name_or_path:
            with suppress(InputError):  # a deleted source must not fail the save
                copy_source_files(source, directory)


def _build_mixture(
    dataset: PostTrainingDataset,
    validator: RowValidator,
    args: PostTrainingConfig,
    task: Task | None,
    *,
    training: bool,
) -> Mixture:
    """Validate a trainer's dataset like a source. A `Mixture` comes from `train`, which has validated its rows."""
    if isinstance(dataset, Mixture):
        if dataset.streamed:
            raise InputError(f"{args.method} cannot read a stream. Pass a source whose rows can be indexed.")
        return dataset
    if not isinstance(dataset, datasets.Dataset):
        raise InputError(f"The dataset has the type {type(dataset).__name__}. Pass a `datasets.Dataset`.")
    if args.eval_fraction:
        raise InputError("eval_fraction applies only to `pixelvl.training.train`. Pass eval_dataset to the trainer.")
    rows = select_eval_rows(format_source(open_sources([dataset], args)[0], task), validator)
    sources = [MapStyleSource(rows, rows.sizes)]
    return args.create_mixture(sources) if training else Mixture(sources, shuffle=False)
