"""Writes a codebook's metrics on a set of images as JSON and HTML."""

import json
import os
from pathlib import Path
from typing import Any

from pixelvl.codebooks.report_page import ReportExample, render_page
from pixelvl.data.image_sources import open_images
from pixelvl.loading import load_codebook
from pixelvl.outputs import require_unused, write_directory_atomically
from pixelvl.utils.devices import get_search_device
from pixelvl.utils.names import get_public_name
from pixelvl_core.errors import InputError, require_positive
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.progress_bars import create_progress_bar
from tokenization_pixel.fitting.images.decoding import ImageDecoder, LocatedImage
from tokenization_pixel.fitting.images.image_pool import report_unreadable_images, subsample_images
from tokenization_pixel.fitting.resources import Resources
from tokenization_pixel.metrics import CodebookMetrics

_MAX_UNLABELLED_EXAMPLES = 4


def save_report(
    codebook: Location,
    source: Any,
    out: str | os.PathLike[str],
    *,
    max_images: int = 500,
    seed: int = 0,
    **source_options: Any,
) -> dict[str, Any]:
    """Evaluate a codebook on images, and write `report.json` and `report.html`.

    Args:
        codebook: The directory or Hub id of the codebook.
        source: A directory of images, a data file or a dataset.
        out: The output directory, which must not contain other work.
        max_images: The maximum number of images to evaluate.
        seed: The seed that selects them.
        **source_options: `split`, `subset`, `column`, `columns` and `streaming`, which select from `source`.

    Returns:
        The contents of `report.json`.
    """
    require_unused(out)
    require_positive("max_images", max_images)
    images = subsample_images(open_images(source, seed=seed, **source_options), max_images, seed)
    loaded_codebook = load_codebook(codebook).to(get_search_device())
    metrics = CodebookMetrics(loaded_codebook)
    error_messages = []
    first_examples: list[ReportExample] = []
    extreme_examples: dict[str, ReportExample] = {}
    with ImageDecoder(Resources().workers) as decoder:
        for image, pixels in create_progress_bar(decoder.decode(images), "Encoding images"):
            if isinstance(pixels, InputError):
                error_messages.append(str(pixels))
                continue
            example = ReportExample(_get_display_name(image, source), metrics.add(pixels))
            if len(first_examples) < _MAX_UNLABELLED_EXAMPLES:
                first_examples.append(example)
            for label, select in (("Best", max), ("Worst", min)):
                previous = extreme_examples.get(label, example)
                extreme_examples[label] = select(previous, example, key=ReportExample.get_psnr)
    report_unreadable_images(error_messages, len(metrics))
    report = {
        "codebook": get_public_name(codebook),
        "source": get_public_name(source),
        "fingerprint": loaded_codebook.fingerprint,
        "codebook_size": len(loaded_codebook.codewords),
        **metrics.summarize(),
        "skipped_images": len(error_messages),
        "fit": loaded_codebook.config.fit,
    }
    labelled_examples = list(extreme_examples.items())
    for example in first_examples:
        if all(example is not extreme for extreme in extreme_examples.values()):
            labelled_examples.append(("", example))
    with write_directory_atomically(out) as directory:
        (directory / "report.json").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        page = render_page(report, loaded_codebook, metrics.counts, labelled_examples)
        (directory / "report.html").write_text(page, encoding="utf-8", errors="replace")
    return report


def _get_display_name(image: LocatedImage, source: Any) -> str:
    """Return the path relative to `source`, or the file name. The page may be shared, so it has no absolute path."""
    if not isinstance(image.source, os.PathLike):
        return Path(image.location).name
    file = Path(image.source)
    is_inside_source = isinstance(source, str | os.PathLike) and Path(source) in file.parents
    return file.relative_to(source).as_posix() if is_inside_source else file.name
