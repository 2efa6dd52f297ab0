# DPO with LoRA on preference pairs. `--train_parts language_model ...` trains in full instead.
method: dpo
beta: 0.1
learning_rate: 1.0e-6
lr_scheduler_type: cosine
warmup_steps: 0.05
num_train_epochs: 1
per_device_train_batch_size: 4
save_total_limit: 2
lora:
  learning_rate: 5.0e-5
uvu:
  lora_parts: [language_model, projector]
haplovl:
  lora_parts: [language_model, connector]
stock:
  lora_parts: [language_model, projector]
