"""HaploVL's stage 1: the pre-decoder learns to predict the ViT's patch features and the text's embeddings."""

from pixelvl.training.distillation.student import load_student
from pixelvl.training.distillation.trainer import DistillationTrainer

__all__ = ["DistillationTrainer", "load_student"]
