"""Pre-training, SFT, LoRA and distillation: the trainers, and `train`, which runs a recipe."""

from pixelvl.training.run import train
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.training.sft.trainer import PixelSFTTrainer

__all__ = ["PixelSFTConfig", "PixelSFTTrainer", "train"]
