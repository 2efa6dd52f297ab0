# GRPO with LoRA, rewarded by the task's score. `--train_parts language_model ...` trains in full instead.
method: grpo
learning_rate: 1.0e-6
lr_scheduler_type: constant
num_train_epochs: 1
num_generations: 8
per_device_train_batch_size: 32  # completions, so 4 prompts
per_device_eval_batch_size: 32
save_total_limit: 2
lora:
  learning_rate: 5.0e-5
uvu:
  lora_parts: [language_model, projector]
haplovl:
  lora_parts: [language_model, connector]
stock:
  lora_parts: [language_model, projector]
