# The HaploVL paper's stage 1. Its batch of 256 is 8 GPUs x 8 rows x 4 steps; on others, change the last.
distill: true
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 2000
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 1.0e-4
max_steps: 40_000
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
dataloader_num_workers: 4
save_steps: 1000
save_total_limit: 2
