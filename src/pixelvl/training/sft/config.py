"""The options of `PixelSFTTrainer` and `DistillationTrainer`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from transformers import AttentionInterface
from trl import SFTConfig

from pixelvl.data.anchor_prompts import ANCHOR_TOKENS
from pixelvl.data.columns import Columns
from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.data.mixture import MapStyleSource, Mixture, Stream
from pixelvl.data.row_sizes import RowReader
from pixelvl.data.screening import RowValidator
from pixelvl.data.streams import ShardSpec
from pixelvl.data.workers import count_available_cores
from pixelvl.loading import get_context_length
from pixelvl.models.chat.thinking import set_training_thinking_mode
from pixelvl.models.families import get_model_family
from pixelvl.models.image_options import limit_media_tokens, set_image_options
from pixelvl.models.messages import Conversation
from pixelvl.models.protocols import ModelConfig, Processor
from pixelvl.models.tower_cache import TowerCache
from pixelvl.training.checkpointing.saving import DEFAULT_SAVE_MINUTES
from pixelvl.training.options.chat_templates import set_chat_template
from pixelvl.training.options.checks import (
    ALL_PARTS,
    LORA_DEFAULTS,
    get_default_lora_parts,
    has_lora_options,
    require_all_used,
    validate_parts,
    validate_ranges,
)
from pixelvl.training.sft.supported_options import require_supported_options
from pixelvl.utils.devices import has_cpu_bfloat16
from pixelvl_core.errors import InputError

_MAX_DEFAULT_WORKERS = 4
_DEFAULT_CPU_CACHE_GB = 2
_MIN_BFLOAT16_HIDDEN_SIZE = 256  # on a CPU, a smaller model spends more time on casts than it saves


def _define_option(default: Any, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


def _define_optional_flag(help_text: str) -> Any:
    return field(default=None, metadata={"help": help_text, "nargs": "?", "const": True})


def _define_learning_rate(part_description: str) -> Any:
    return _define_option(None, f"The learning rate of {part_description}. The default is learning_rate.")


@dataclass
class PixelSFTConfig(SFTConfig):
    """TRL's `SFTConfig`, with options for data, model parts, LoRA, pixel supervision and distillation.

    Each field's `help` describes it, and `pixelvl train --help-all` prints them all. An option that is out of range,
    unsupported or without effect raises `InputError`.
    """

    media_root: str | None = _define_option(None, "The first base directory of relative media paths.")
    allow_urls: bool = _define_option(False, "Fetch images and videos that rows name by URL.")
    columns: list[str] | None = _define_option(None, "ROLE=NAME for non-standard fields, such as question=query.")
    prompt: str | None = _define_option(None, "The question of rows that have none. It is appended to any other row's.")
    split: str | None = _define_option(None, "The split to train on. The default is train.")
    task: str | None = _define_option(
        None, "text, classification, extraction or detection. The default is inferred from the rows."
    )
    schema: str | None = _define_option(None, "A JSON schema file for extraction. The default is inferred.")
    box_format: str | None = _define_option(
        None, "fractions, qwen3_vl, qwen2_5_vl or qwen2_vl, for detection. The default is the model's own."
    )
    eval_generation_rows: int = _define_option(
        256, "The most held-out rows that each evaluation answers, for a task's metrics. 0 turns it off."
    )
    early_stopping_patience: int | None = _define_option(
        None, "Stop after this many evaluations without a better metric_for_best_model, and keep the best model."
    )
    eval_fraction: float | None = _define_option(None, "Hold out this fraction of the rows, split by image.")
    data_weights: list[float] | None = _define_option(
        None, "Each source's fraction of the rows. The default is its size."
    )
    streaming: bool = _define_option(False, "Read and check rows as they are needed. Requires max_steps.")
    pack_length: int | None = _define_option(
        None, "Fill packs of up to this many tokens. A batch's size then counts packs."
    )
    num_frames: int | None = _define_option(
        None, "The frame limit of a video, saved with the result. Default: the model's, or 16."
    )
    do_image_splitting: bool | None = _define_option(
        None, "Split images into tiles, saved with the result. Default: the model's."
    )
    max_tiles: int | None = _define_option(
        None, "The tile limit of an image, saved with the result. Default: the model's."
    )
    do_upscale: bool | None = _define_option(
        None, "If false, tile a small image at its own size. Default: the model's."
    )
    max_image_tokens: int | None = _define_option(
        None, "The token limit of an image for UVU, Qwen and Gemma 4. Default: the model's, but at most 4,096."
    )
    max_video_tokens: int | None = _define_option(
        None, "The token limit of a video for Qwen. Default: the model's, but at most 4,096."
    )
    thinking: bool | None = _define_optional_flag(
        "Train and save the model in thinking mode. Default: on if the rows have reasoning."
    )
    max_bad_share: float = _define_option(
        0.01, "The fraction of rows that may be invalid. They are logged and skipped."
    )

    train_parts: list[str] | None = _define_option(None, f"The parts trained in full, of {', '.join(ALL_PARTS)}.")
    lora_parts: list[str] | None = _define_option(
        None, "The parts that get LoRA instead. The result is then an adapter."
    )
    lora_r: int | None = _define_option(None, "LoRA's rank, 16 by default. Any LoRA option turns LoRA on.")
    lora_alpha: int | None = _define_option(None, "LoRA's scale is this over the rank. The default is 32.")
    lora_dropout: float | None = _define_option(None, "Dropout on LoRA's inputs. The default is 0.")
    lora_target_modules: list[str] | None = _define_option(
        None, "The layers of lora_parts that get LoRA, such as q_proj v_proj. The default is all linear layers."
    )
    use_rslora: bool = _define_option(False, "Rank-stabilized LoRA: divide lora_alpha by the rank's square root.")
    use_dora: bool = _define_option(False, "Use DoRA instead of plain LoRA.")
    load_in_4bit: bool = _define_option(False, "QLoRA: load the language model's blocks in 4 bits.")
    language_model_learning_rate: float | None = _define_learning_rate("the language model")
    vision_tower_learning_rate: float | None = _define_learning_rate("the vision tower")
    projector_learning_rate: float | None = _define_learning_rate("the projector")
    pre_decoder_learning_rate: float | None = _define_learning_rate("HaploVL's pre-decoder")
    connector_learning_rate: float | None = _define_learning_rate("HaploVL's connector")
    gate_learning_rate: float | None = _define_learning_rate("a warm start's gates")
    pixel_head_learning_rate: float | None = _define_option(
        None, "The learning rate of the pixel head. The default is 0.005 for a structured one, else learning_rate."
    )
    pixel_skip_learning_rate: float | None = _define_option(
        None, "The learning rate of the pixel skip. The default is 0.1."
    )
    pixel_skip_weight_decay: float = _define_option(0.7, "The weight decay of the pixel skip. It limits drift.")

    pixel_supervision: bool = _define_option(False, "Also predict each next patch's code, and train the pixel head.")
    codebook: str | None = _define_option(
        None, "The codebook. The default is the model's, or else one that the run fits."
    )
    codebook_size: int | None = _define_option(
        None, "The size of a codebook that the run fits. Default: by patch count."
    )
    pixel_head_type: str | None = _define_option(
        None, "structured, or the paper's free. Default: the model's, or structured."
    )
    new_head: bool = _define_option(False, "Discard the model's pixel head, to change its type or its codebook.")
    pixel_skip: bool | None = _define_option(
        None, "Train the pixel skip. Default: under pixel supervision, if the tower is frozen."
    )
    anchor_weight: float = _define_option(
        1.0, "The weight of the KL from the source on unlabelled images. 0 turns it off."
    )
    anchor_tokens: int = _define_option(
        ANCHOR_TOKENS, "The token limit of the source's answer for an unlabelled image."
    )
    image_loss_weight: float | None = _define_option(
        None, "The weight of the image loss. The default is the model's, 0.5."
    )
    pixel_target_share: float = _define_option(
        0.5, "The fraction of each image's targets that long-tail balance keeps."
    )
    calibration_rows: int = _define_option(16, "Rows on which a new pixel head is calibrated before the first step.")
    gradient_angle_steps: int = _define_option(0, "The interval at which to log the text-image gradient angles.")
    distill: bool = _define_option(
        False, "HaploVL's stage 1: train the pre-decoder alone, against a ViT and the embeddings."
    )
    teacher: str | None = _define_option(
        None, "The ViT to distil from. The default is the one that the model started from."
    )

    tower_cache_gb: float | None = _define_option(
        None, "CPU memory for a frozen tower's features: 2 on a CPU, else none."
    )
    tower_cache_disk_gb: float = _define_option(
        50.0, "Disk for the features that do not fit, if the run has several epochs."
    )
    attn_implementation: str | None = _define_option(
        None, "The attention backend, such as flex_attention. Default: sdpa."
    )
    save_minutes: float = _define_option(
        DEFAULT_SAVE_MINUTES, "Also save a checkpoint when the last is this old. 0 turns it off."
    )
    allow_changed_data: bool = _define_option(
        False, "Resume from resume_from_checkpoint although rows or images changed."
    )

    # TRL's options, with other defaults.
    packing: bool = _define_option(True, "Concatenate a batch's rows without padding. The update is unchanged.")
    max_length: int | None = _define_option(
        None, "A longer row is invalid, not truncated. Default: the context length."
    )
    assistant_only_loss: bool | None = _define_optional_flag("Train only on the answers, which is the default.")
    shuffle_dataset: bool | None = _define_option(None, "If false, rows are read in their stored order.")
    pad_to_multiple_of: int | None = _define_option(None, "Without packing, pad a batch to a multiple of this length.")
    logging_steps: float | None = _define_option(
        None, "The default is 10, or fewer so that a short run logs about 20 times."
    )
    hub_strategy: str = _define_option("end", "Must stay `end`: checkpoints are not pushed.")
    dataloader_num_workers: int | None = _define_option(
        None, "Processes that prepare batches: up to 4 on a GPU, else none."
    )
    dataloader_persistent_workers: bool = _define_option(True, "Keep the training loader's workers between epochs.")
    logging_nan_inf_filter: bool = _define_option(False, "Off, since a non-finite loss stops the run.")
    ddp_timeout: int = _define_option(7200, "Seconds that a rank waits for another, which may be fitting a codebook.")
    disable_tqdm: bool | None = _define_option(False, "Hide the progress bar.")
    remove_unused_columns: bool = _define_option(False, "Must stay off: the collator reads whole rows.")
    ddp_find_unused_parameters: bool | None = _define_option(True, "On, since a rank without images skips the tower.")
    ddp_broadcast_buffers: bool | None = _define_option(False, "Off, since the codebook is a large constant buffer.")

    def __post_init__(self: Any) -> None:  # `Any`, since mypy does not see the inherited fields
        self.pad_to_multiple_of = None if self.pad_to_multiple_of == "auto" else self.pad_to_multiple_of
        self._validate_options()
        self._set_hardware_defaults()
        if self.shuffle_dataset is False:
            self.train_sampling_strategy = "sequential"
        self.scale_logging, self.logging_steps = self.logging_steps is None, self.logging_steps or 10
        self.dataset_kwargs = {"skip_prepare_dataset": True}
        super().__post_init__()
        self.mixed_precision = "bf16" if self.bf16 else "fp16" if self.fp16 else "no"  # overrides the launcher's
        if self.accelerator_config.split_batches or self.accelerator_config.dispatch_batches:
            raise InputError("Each rank loads its own batches. Remove split_batches and dispatch_batches.")
        self.accelerator_config.dispatch_batches = False  # it would slice the patches as if they were rows
        if self.is_sharded:  # otherwise each rank stores unsharded gradients during accumulation
            overrides = self.accelerator_config.gradient_accumulation_kwargs or {}
            self.accelerator_config.gradient_accumulation_kwargs = {"sync_each_batch": True} | overrides
        if self.n_gpu > 1:  # TRL does not support DataParallel. Several GPUs need `accelerate launch`.
            self._n_gpu = 1
        if self.is_sharded and (self.distill or self.gradient_angle_steps or self.load_in_4bit):
            raise InputError("distill, gradient_angle_steps and load_in_4bit do not work under FSDP. Launch with DDP.")

    @property
    def is_sharded(self) -> bool:
        """Whether the options or the launcher enable FSDP."""
        return bool(self.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"

    @property
    def has_bfloat16_frozen_weights(self) -> bool:
        """Whether frozen linear layers are stored in bfloat16."""
        return bool(self.bf16 and self.lora_parts and not self.is_sharded)

    @property
    def trains_on_answers_only(self) -> bool:
        """`assistant_only_loss` and `completion_only_loss` are synonyms, and default to true."""
        flags = [flag for flag in (self.assistant_only_loss, self.completion_only_loss) if flag is not None]
        return not self.distill and (any(flags) or not flags)

    @property
    def order_seed(self) -> int:
        """The seed of the row order and of `eval_fraction`'s split."""
        return self.seed if self.data_seed is None else self.data_seed

    def get_non_default_options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, by name."""
        return {
            option.name: value for option in fields(self) if (value := getattr(self, option.name)) != option.default
        }

    def get_lora_option(self, name: str) -> float:
        """Return `lora_r`, `lora_alpha` or `lora_dropout`, or its default if it is None."""
        return LORA_DEFAULTS[name] if getattr(self, name) is None else getattr(self, name)

    def get_global_batch(self, batch_size: int) -> GlobalBatchConfig:
        """Return the split of a step for a per-device `batch_size`, which `auto_find_batch_size` may have lowered."""
        return GlobalBatchConfig(
            batch_size, self.gradient_accumulation_steps, self.world_size, self.dataloader_drop_last
        )

    def configure_for_model(self: Any, processor: Processor, config: ModelConfig) -> None:
        """Validate and complete the options that depend on the model.

        Args:
            processor: The model's processor. It receives the image, video and chat template options.
            config: The model's config.
        """
        family, text_config = get_model_family(config), config.get_text_config()
        family.require_trainable(config, self.pixel_supervision)
        validate_parts(vars(self), family.parts)
        if self.router_aux_loss_coef and not hasattr(text_config, "output_router_logits"):
            raise InputError(f"A {config.model_type} model has no load-balancing loss. Remove router_aux_loss_coef.")
        for name in ("pack_length", "eval_packing"):
            if getattr(self, name) and not family.supports_packing:
                raise InputError(f"The rows of a {config.model_type} model cannot be packed. Remove {name}.")
        self.packing = self.packing and family.supports_packing
        require_all_used(self.get_non_default_options(), config)
        if has_lora_options(vars(self)) and not self.lora_parts:
            self.lora_parts = get_default_lora_parts(vars(self), config)
        set_image_options(processor, self.do_image_splitting, self.max_tiles, self.do_upscale, self.max_image_tokens)
        set_chat_template(processor, self.chat_template_path, self.eos_token, self.trains_on_answers_only)
        if self.num_frames:
            family.set_num_frames(processor, self.num_frames)
        if self._cpu_may_use_bf16 and text_config.hidden_size >= _MIN_BFLOAT16_HIDDEN_SIZE:
            self.bf16, self.mixed_precision = True, "bf16"

    def apply_processor_defaults(self, processor: Processor, conversations: Iterable[Conversation]) -> None:
        """Set the media token limits and the thinking mode.

        Args:
            processor: The processor to modify.
            conversations: A sample of the training rows, which determines the default thinking mode.
        """
        limit_media_tokens(processor, self.max_image_tokens, self.max_video_tokens)
        set_training_thinking_mode(processor, self.thinking, conversations)

    def build_validator(self, processor: Processor, config: ModelConfig) -> RowValidator:
        """Build the row validator for a model's processor and config."""
        max_length = self.max_length or get_context_length(config)
        max_length = min(max_length, self.pack_length or max_length)
        anchor_tokens = self.anchor_tokens if self.pixel_supervision else 0
        reader = RowReader(processor, self.num_frames, self.distill, anchor_tokens)
        return RowValidator(reader, max_length, self.max_bad_share, self.dataset_num_proc, bool(self.pack_length))

    def create_mixture(self, sources: Sequence[MapStyleSource | Stream]) -> Mixture:
        """Return a mixture of `sources` with this run's weights, order and packing."""
        return Mixture(
            sources,
            self.data_weights,
            seed=self.order_seed,
            pack_length=self.pack_length,
            shuffle=self.train_sampling_strategy == "random",
            share=ShardSpec(self.process_index, self.world_size),
        )

    def create_tower_cache(self: Any, mixture: Mixture) -> TowerCache:
        """Return the tower cache for a run on `mixture`. It is off by default on a GPU, which it would synchronize."""
        default_gb = _DEFAULT_CPU_CACHE_GB if self.use_cpu else 0
        memory_gb = default_gb if self.tower_cache_gb is None else self.tower_cache_gb
        if not memory_gb:
            return TowerCache(None)
        has_several_epochs = self.num_train_epochs > 1
        if self.max_steps > 0:
            global_batch, pack_count = self.get_global_batch(self.per_device_train_batch_size), mixture.packs_per_epoch
            has_several_epochs = bool(pack_count) and self.max_steps > global_batch.count_steps(pack_count)
        disk = (self.output_dir, int(self.tower_cache_disk_gb * 2**30)) if has_several_epochs else None
        return TowerCache(int(memory_gb * 2**30), disk=disk)

    def _validate_options(self) -> None:
        require_supported_options(self)
        validate_ranges(vars(self))
        Columns.parse(self.columns)
        if self.eval_fraction is not None and not 0 < self.eval_fraction < 1:
            raise InputError(f"eval_fraction is {self.eval_fraction}. Use a number between 0 and 1, such as 0.05.")
        validate_parts(vars(self), ALL_PARTS)
        require_all_used(self.get_non_default_options())
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise InputError(
                f"train_sampling_strategy is {self.train_sampling_strategy!r}, but packed rows need no grouping. "
                "Use random or sequential."
            )
        backend = (self.attn_implementation or "eager").removeprefix("paged|")
        if backend not in ("eager", *AttentionInterface()) and "/" not in backend:  # a Hub kernel has a slash
            raise InputError(
                f"attn_implementation is {backend!r}. Use sdpa, eager, flex_attention or flash_attention_2."
            )
        if self.shuffle_dataset and self.train_sampling_strategy == "sequential":
            raise InputError("shuffle_dataset contradicts train_sampling_strategy=sequential. Remove one of them.")

    def _set_hardware_defaults(self: Any) -> None:
        """Replace TRL's defaults, which enable bfloat16 and activation checkpointing on every device."""
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        on_gpu = torch.cuda.is_available() and not self.use_cpu
        launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if self.bf16 is None and not self.fp16 and launcher_precision != "no":
            if launcher_precision not in ("bf16", "fp16"):
                raise InputError(f"The launcher's mixed_precision is {launcher_precision}. Use bf16, fp16 or no.")
            self.bf16, self.fp16 = launcher_precision == "bf16", launcher_precision == "fp16"
        self._cpu_may_use_bf16 = self.bf16 is None and not self.fp16 and self.use_cpu and has_cpu_bfloat16()
        if self.bf16 is None:
            self.bf16 = on_gpu and not self.fp16 and torch.cuda.is_bf16_supported(including_emulation=False)
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = on_gpu
        self.dataloader_pin_memory = self.dataloader_pin_memory and on_gpu
        if self.dataloader_num_workers is None:
            self.dataloader_num_workers = min(_MAX_DEFAULT_WORKERS, count_available_cores() - 1) if on_gpu else 0
