"""Classifies each option of TRL's `SFTConfig` as supported or unsupported."""

from dataclasses import MISSING, fields
from typing import Any

from trl import SFTConfig

from pixelvl_core.errors import InputError

SUPPORTED_OPTIONS = frozenset(
    """
    output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
    lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
    optim_target_modules gradient_accumulation_steps max_grad_norm bf16 fp16 bf16_full_eval fp16_full_eval tf32
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
    activation_offloading torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config
    neftune_noise_alpha torch_empty_cache_steps auto_find_batch_size
    logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter log_level
    log_level_replica include_num_input_tokens_seen disable_tqdm report_to run_name project trackio_space_id
    trackio_bucket_id trackio_static_space_id debug skip_memory_metrics
    do_train do_eval eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only eval_on_start
    eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
    save_only_model save_strategy save_steps save_on_each_node save_total_limit load_best_model_at_end
    metric_for_best_model greater_is_better resume_from_checkpoint ignore_data_skip
    restore_callback_states_from_checkpoint push_to_hub hub_token hub_private_repo hub_model_id hub_revision
    full_determinism seed data_seed use_cpu accelerator_config local_rank fsdp fsdp_config deepspeed
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout
    dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor
    dataloader_persistent_workers dataloader_multiprocessing_context
    train_sampling_strategy shuffle_dataset dataset_num_proc
    model_init_kwargs trust_remote_code chat_template_path eos_token max_length packing eval_packing
    pad_to_multiple_of completion_only_loss assistant_only_loss router_aux_loss_coef
    """.split()  # noqa: SIM905
)
# For each option, the values that match this trainer's fixed behavior, and the reason that others are refused.
UNSUPPORTED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "average_tokens_across_devices": ((True,), "Each loss term is a mean over all ranks."),
    "dataloader_in_order": ((True,), "The row order depends only on the seed."),
    "dataset_kwargs": ((None, {"skip_prepare_dataset": True}), "Rows are prepared as they are needed."),
    "dataset_text_field": (("text",), "The schema is detected from field names, so rename that field."),
    "do_predict": ((False,), "`pixelvl eval` writes a model's answers."),
    "enable_jit_checkpoint": ((False,), "SIGTERM saves a checkpoint without it."),
    "hub_always_push": ((False,), "Only the result is pushed."),
    "hub_strategy": (("end",), "Only the result is pushed."),
    "label_names": ((None, ["labels"]), "The collator creates the labels."),
    "label_smoothing_factor": ((0,), "The loss is plain cross-entropy."),
    "length_column_name": (("length",), "Lengths are counted from the rows."),
    "loss_type": (("nll", "chunked_nll"), "The loss is plain cross-entropy."),
    "packing_strategy": (("bfd",), "Rows are never split. pack_length fills packs with whole rows."),
    "pad_token": ((None,), "Set the tokenizer's pad_token instead."),
    "padding_free": ((False,), "`packing`, which is on by default, removes the padding."),
    "parallelism_config": ((None,), "Launch with DDP or FSDP2."),
    "remove_unused_columns": ((False,), "The collator reads whole rows."),
    "truncation_mode": (("keep_start",), "Rows are never truncated. One that exceeds max_length is invalid."),
    "use_cache": ((False,), "Training uses no key-value cache."),
}


def require_supported_options(args: SFTConfig) -> None:
    """Raise `InputError` for an unsupported value. An option that a later TRL adds must keep its default."""
    for option in fields(SFTConfig):
        if not option.init or option.name in SUPPORTED_OPTIONS:
            continue
        default = option.default if option.default_factory is MISSING else option.default_factory()
        unknown_option = ((default,), "It is newer than this version of PixelVL.")
        allowed_values, reason = UNSUPPORTED_OPTIONS.get(option.name, unknown_option)
        if (value := getattr(args, option.name)) not in allowed_values:
            raise InputError(f"{option.name}={value} is not supported by this trainer. {reason} Remove the option.")
