# The UVU paper's pre-training: one packed sequence of 32K tokens on each GPU. Its model is
#   pixelvl init uvu --vision google/siglip2-so400m-patch16-naflex --llm Qwen/Qwen2.5-3B-Instruct --codebook DIR
pixel_supervision: true
pixel_head_type: free
train_parts: [language_model, projector, vision_tower]
pack_length: 32768
per_device_train_batch_size: 1
learning_rate: 2.0e-5
warmup_steps: 0.01
lr_scheduler_type: cosine  # ours
num_train_epochs: 1
dataloader_num_workers: 4
save_steps: 1000
save_total_limit: 2
