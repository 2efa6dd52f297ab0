# The HaploVL paper's stage 3. Its batch of 128 is 8 GPUs x 2 rows x 8 steps; on others, change the last.
train_parts: [language_model, connector, pre_decoder]
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03  # ours
adam_beta1: 0.9
adam_beta2: 0.98
weight_decay: 0.0
max_steps: 30_000
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
dataloader_num_workers: 4
save_steps: 1000
save_total_limit: 2
