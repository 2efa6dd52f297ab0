# HaploVL's stage 1 at a small scale: the pre-decoder learns the ViT's features and the language model's embeddings.
distill: true
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
adam_beta2: 0.95
weight_decay: 1.0e-4
num_train_epochs: 3
per_device_train_batch_size: 4
save_total_limit: 2
