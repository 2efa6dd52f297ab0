# HaploVL's continuation on several images and video, from the result of stage 3. We know of no settings for it, so
# these are stage 3's, with its batch of 128 as 8 GPUs x 1 row x 16 steps. The data should keep single images too.
train_parts: [language_model, connector, pre_decoder]
num_frames: 12
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
adam_beta1: 0.9
adam_beta2: 0.98
weight_decay: 0.0
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
dataloader_num_workers: 4
save_steps: 1000
save_total_limit: 2
