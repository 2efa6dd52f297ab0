"""LoRA-tune with the trainer itself, as in TRL: python training/lora_sft.py MODEL DATA OUT"""

import sys

from pixelvl.data.screening import screened_dataset
from pixelvl.data.sources import open_rows
from pixelvl.loading import load_model, load_processor
from pixelvl.outputs import require_unused
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer

if __name__ == "__main__":
    location, data, output_directory = sys.argv[1:]
    require_unused(output_directory)
    processor = load_processor(location)
    trainer = PixelSFTTrainer(
        load_model(location, dtype="float32"),
        PixelSFTConfig(
            output_directory, lora_parts=["language_model"], learning_rate=3e-4, per_device_train_batch_size=4
        ),
        processing_class=processor,
        train_dataset=screened_dataset(open_rows(data), processor, max_length=4096, max_bad_share=0),
    )
    trainer.train()
    trainer.save_model()
