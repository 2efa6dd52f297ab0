"""Sets a run's codebook and pixel head, and fits a codebook if there is none."""

import random
import sys
from collections.abc import Iterator
from pathlib import Path

from accelerate import PartialState
from PIL import Image
from torchvision.transforms.v2.functional import to_pil_image

from pixelvl.data.collator import ConversationCollator
from pixelvl.data.conversations import get_parts, to_conversation
from pixelvl.data.mixture import Mixture
from pixelvl.data.row_sizes import RowReader
from pixelvl.loading import load_codebook
from pixelvl.models.model_state import PixelState
from pixelvl.models.serialization.pixel_head_files import PIXEL_SETTINGS_NAME
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.outputs import write_directory_atomically
from pixelvl.training.checkpointing.resuming import list_checkpoints
from pixelvl.training.checkpointing.run_directory import CODEBOOK_DIRECTORY_NAME
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.utils.devices import get_search_device
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import load_image
from pixelvl_core.media.patches import PATCH_SIZE, from_patches
from pixelvl_core.pretrained.loading import load_config
from pixelvl_core.storage.adapter_records import CODEBOOK_RECORD_NAME, read_record
from tokenization_pixel import PixelCodebook, fit_codebook

_MAX_VIEWS = 4096
_MAX_CODEBOOK_SIZE = 16_384
_MIN_PATCHES_PER_CODE = 16


def prepare_pixel_head(
    vlm: VisionLanguageModel, args: PixelSFTConfig, mixture: Mixture, collator: ConversationCollator
) -> None:
    """Give the model the codebook and the type of pixel head that the options require.

    Args:
        vlm: The model to modify.
        args: The run's options.
        mixture: The training data, on which a missing codebook is fitted.
        collator: Provides the processor and the media settings.
    """
    pixel_state = vlm.pixel_state
    current_codebook, current_type = pixel_state.codebook, pixel_state.pixel_config.pixel_head_type
    if args.codebook_size and (current_codebook is not None or args.codebook):
        raise InputError("codebook_size applies to a codebook that the run fits, and this run has one. Remove it.")
    codebook = load_codebook(args.codebook) if args.codebook else current_codebook
    is_same_type = args.pixel_head_type in (None, current_type)
    is_new_head = args.new_head or getattr(pixel_state.pixel_head, "is_new", False)
    if current_codebook is not None:
        if not (is_same_type or is_new_head):
            raise InputError(
                f"pixel_head_type is {args.pixel_head_type}, but the model has a {current_type} head. Keep it with "
                f"--pixel_head_type {current_type}, or discard it with --new-head."
            )
        if is_same_type and not args.new_head and codebook.fingerprint == current_codebook.fingerprint:
            return
    if hasattr(vlm.transformers_model, "peft_config") and not vlm.family.stores_pixel_head_separately:
        raise InputError("An adapter's codebook and pixel head cannot be replaced. Merge the adapter first.")
    codebook = codebook or _load_or_fit_codebook(args, mixture, collator)
    pixel_state.set_codebook(codebook, new_head=is_new_head, head_type=args.pixel_head_type)


def require_same_codebook(checkpoint: Path, pixel_state: PixelState) -> None:
    """Raise `InputError` if `checkpoint` records a codebook other than the model's."""
    config = read_record(checkpoint, PIXEL_SETTINGS_NAME) or read_record(checkpoint, "config.json")
    fingerprint = config.get("codebook_fingerprint") or read_record(checkpoint, CODEBOOK_RECORD_NAME).get("fingerprint")
    if fingerprint not in (None, pixel_state.pixel_config.codebook_fingerprint):
        raise InputError(
            f"{str(checkpoint)!r} was trained with another codebook, {fingerprint}. Pass it as --codebook."
        )


def _load_or_fit_codebook(args: PixelSFTConfig, mixture: Mixture, collator: ConversationCollator) -> PixelCodebook:
    """Return the codebook in the run directory. A new run fits it, or copies that of the run that it resumes."""
    directory, checkpoint = Path(args.output_dir, CODEBOOK_DIRECTORY_NAME), args.resume_from_checkpoint
    if args.should_save and not directory.exists():
        source = Path(checkpoint).parent / CODEBOOK_DIRECTORY_NAME if isinstance(checkpoint, str | Path) else directory
        codebook = load_codebook(source) if source.exists() else _fit_run_codebook(args, mixture, collator)
        with write_directory_atomically(directory) as temporary_directory:
            codebook.save_pretrained(temporary_directory)
    elif args.should_save:
        is_resumed = bool(list_checkpoints(directory.parent))
        if not (is_resumed and args.codebook_size in (None, load_config(directory).codebook_size)):
            raise InputError(
                f"{str(directory)!r} is another run's codebook. Pass it as --codebook, or pass another --output_dir."
            )
    PartialState().wait_for_everyone()
    return load_codebook(directory)


def _fit_run_codebook(args: PixelSFTConfig, mixture: Mixture, collator: ConversationCollator) -> PixelCodebook:
    if not (views := list(_sample_target_views(mixture, collator, args.seed))):
        raise InputError("Pixel supervision requires images, and no row has one. Add rows with images.")
    max_size = sum(view.width * view.height for view in views) // PATCH_SIZE**2 // _MIN_PATCHES_PER_CODE
    largest_power_of_two = 1 << max(max_size.bit_length() - 1, 1)
    size = args.codebook_size or min(largest_power_of_two, _MAX_CODEBOOK_SIZE)
    sys.stderr.write(f"Codebook: fitting {size:,} codewords on {len(views):,} views of the training images\n")
    device = "cpu" if args.use_cpu else get_search_device()
    return fit_codebook(views, size, seed=args.seed, smallest_side=1024, device=device, workers=0)


def _sample_target_views(mixture: Mixture, collator: ConversationCollator, seed: int) -> Iterator[Image.Image]:
    """Yield views at the scale of the pixel targets, from rows across all sources, with an equal limit for each row."""
    reader = RowReader(collator.processor, collator.num_frames, True)
    rows, rng = list(mixture.sample(_MAX_VIEWS)), random.Random(seed)
    for row in rows:
        views = []
        for part in get_parts(reader.decode_videos(to_conversation(row, collator.finder, needs_answer=False))):
            views += reader.family.get_target_views(collator.processor, load_image(part["image"]))[1]
        view_count = min(len(views), max(1, _MAX_VIEWS // len(rows)))
        yield from (to_pil_image(from_patches(view)) for view in rng.sample(views, view_count))
