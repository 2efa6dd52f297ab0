"""Direct preference optimization, with TRL's losses and metrics."""

from pixelvl.training.dpo.config import PixelDPOConfig
from pixelvl.training.dpo.trainer import PixelDPOTrainer

__all__ = ["PixelDPOConfig", "PixelDPOTrainer"]
