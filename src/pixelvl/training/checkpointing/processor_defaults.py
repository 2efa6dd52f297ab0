"""Keeps a resumed run on the thinking mode and the media token limits with which it started."""

from pathlib import Path

from transformers import AutoProcessor
from transformers.utils import PROCESSOR_NAME

from pixelvl.models.chat.thinking import is_thinking
from pixelvl.models.families import get_processor_family
from pixelvl.models.image_options import DEFAULT_MAX_TOKENS
from pixelvl.training.checkpointing.resuming import find_defect, list_checkpoints
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl_core.pretrained.loading import load_preprocessor


def pin_processor_defaults(args: PixelSFTConfig) -> None:
    """Fill in the unset processor options from the run's checkpoint, if it has one.

    Args:
        args: The options to change. The run record is checked later, and refuses a checkpoint of another run.
    """
    checkpoints = list_checkpoints(Path(args.output_dir))
    if args.resume_from_checkpoint:
        checkpoints.insert(0, Path(args.resume_from_checkpoint))
    for checkpoint in checkpoints:
        if (checkpoint / PROCESSOR_NAME).is_file() and find_defect(checkpoint) is None:
            processor = load_preprocessor(AutoProcessor, checkpoint)
            if args.thinking is None:
                args.thinking = is_thinking(processor)
            for kind, limit in get_processor_family(processor).get_media_token_limits(processor).items():
                if limit > DEFAULT_MAX_TOKENS and getattr(args, f"max_{kind}_tokens") is None:
                    setattr(args, f"max_{kind}_tokens", limit)
            return
