# HaploVL's stage 2: the connector alone, on captions.
train_parts: [connector]
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
num_train_epochs: 1
per_device_train_batch_size: 4
save_total_limit: 2
