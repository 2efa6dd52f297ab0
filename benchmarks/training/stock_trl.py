"""The stock SFTTrainer baseline: python stock_trl.py MODEL DATA OUTPUT EPOCHS lora|full [tiled]

MODEL is a SmolVLM. The settings are the trainer's fastest, and the tower is frozen, as in PixelVL's recipes.
"""

import sys

import datasets
import torch
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

if __name__ == "__main__":
    model_name, data_path, output_directory, epochs, method = sys.argv[1:6]
    is_tiled = "tiled" in sys.argv[6:]
    on_gpu = torch.cuda.is_available()
    bf16 = on_gpu or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    rows = datasets.Dataset.from_json(data_path).cast_column("images", datasets.List(datasets.Image()))
    args = SFTConfig(
        output_directory,
        num_train_epochs=int(epochs),
        learning_rate=3e-4,
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        assistant_only_loss=all(rows.data["images"].to_pylist()),  # with it, TRL fails on a row without images
        per_device_train_batch_size=1 if is_tiled else 4,
        bf16=bf16,
        use_cpu=not on_gpu,
        activation_checkpointing=False,
        max_length=None,
        pad_to_multiple_of=None,
        save_strategy="no",
    )
    model = AutoModelForImageTextToText.from_pretrained(
        model_name, dtype="bfloat16" if bf16 and method == "lora" else "float32"
    )
    model.model.vision_model.requires_grad_(False)
    lora_config = LoraConfig(r=16, lora_alpha=32, target_modules=r"model\.(text_model|connector)\..*proj")
    trainer = SFTTrainer(
        model,
        args,
        train_dataset=rows,
        processing_class=AutoProcessor.from_pretrained(model_name, do_image_splitting=is_tiled),
        peft_config=lora_config if method == "lora" else None,
    )
    trainer.train()
    trainer.save_model()
