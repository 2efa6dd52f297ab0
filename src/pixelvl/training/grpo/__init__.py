"""Group relative policy optimization, with TRL's losses and metrics."""

from pixelvl.training.grpo.config import PixelGRPOConfig
from pixelvl.training.grpo.trainer import PixelGRPOTrainer

__all__ = ["PixelGRPOConfig", "PixelGRPOTrainer"]
