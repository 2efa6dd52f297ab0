"""Publishes a directory: stage its files, smoke-test them, write the card, check for private data, and upload."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from pixelvl.building import merge_adapter
from pixelvl.export.stock_checkpoint import export_model
from pixelvl.hub.artifact import (
    CARD_FILE,
    SCORES_FILE,
    Artifact,
    identify_artifact,
    list_files,
    stage_artifact,
    stage_recipe,
)
from pixelvl.hub.cards.generated import Measurements, generate_card
from pixelvl.hub.cards.merging import merge_card, parse_card, read_local_card
from pixelvl.hub.cards.results import (
    CODEBOOK_IMAGE_FILE,
    FingerprintGetter,
    ResultPaths,
    collect_codebook_reports,
    collect_evaluation_scores,
    read_final_losses,
    render_codebook_image,
    write_scores,
)
from pixelvl.hub.privacy import require_no_private_data
from pixelvl.hub.smoke_test import run_smoke_test
from pixelvl.hub.upload import Destination, FileReader, upload_directory
from pixelvl.models.serialization.fingerprints import compute_file_fingerprints
from pixelvl.models.serialization.locations import ModelLocation, locate_model
from pixelvl.models.serialization.provenance import VOCABULARY_FILES
from pixelvl_core.errors import InputError

# Binary files, the package's own code, and vocabularies, whose tokens can look like paths.
_UNSCANNED_SUFFIXES = (".safetensors", ".png", ".py")
_UNSCANNED_FILES = ("tokenizer.json", *VOCABULARY_FILES)


@dataclass(frozen=True)
class PushResult:
    """What `push_to_hub` uploaded, or would upload.

    Attributes:
        repo_id: The repository id. After an upload it includes the namespace.
        kind: "model", "adapter" or "codebook".
        files: The size in bytes of each file, by its path in the repository.
        card: The content of README.md.
        commit: The commit, or None after a dry run.
    """

    repo_id: str
    kind: str
    files: dict[str, int]
    card: str
    commit: CommitInfo | None


def push_to_hub(
    directory: str | os.PathLike[str],
    repo_id: str,
    *,
    merge: bool = False,
    export: bool = False,
    base: str | None = None,
    allow_different_base: bool = False,
    results: ResultPaths = (),
    license: str | None = None,
    tags: Sequence[str] = (),
    dry_run: bool = False,
    **destination_options: Any,
) -> PushResult:
    """Publish a model, an adapter or a codebook in one commit.

    Args:
        directory: The local directory of the model, adapter or codebook.
        repo_id: The target repository, which is created if it does not exist.
        merge: Publish the result of `merge_adapter`.
        export: Publish the result of `export_model`.
        base: The repository of an adapter's base, if the adapter names a local directory. With `merge` or `export`, it
            can also be a directory.
        allow_different_base: Accept `base` even if the adapter was trained on other weights.
        results: Output directories of `pixelvl eval` or `pixelvl codebook report`, for the card. Those inside
            `directory` are found automatically.
        license: The card's license id. By default it is inherited from the source models.
        tags: Additional tags for the card.
        dry_run: Run every step except the upload.
        **destination_options: `public`, `revision` (a branch), `tag`, `token`, `create_pr`, `commit_message` and
            `commit_description`.

    Returns:
        The uploaded files, the card and the commit.
    """
    directory = Path(directory)
    destination = Destination(repo_id, **destination_options)
    _validate_arguments(directory, destination)
    if not dry_run:
        destination.require_token()
    local_card = read_local_card(directory / CARD_FILE)
    metadata_overrides: dict[str, Any] = {"tags": list(tags)}
    if license:
        metadata_overrides["license"] = license
    with tempfile.TemporaryDirectory(prefix="pixelvl-push-") as temporary_directory:
        source = locate_model(directory, base, allow_different_base)
        if merge or export:
            converted_directory = Path(temporary_directory, "converted")
            convert_model = export_model if export else merge_adapter
            sys.stderr.write(convert_model(source, converted_directory).format_summary() + "\n")
            artifact = identify_artifact(locate_model(converted_directory))
        else:
            artifact = identify_artifact(source)
        staging_directory = Path(temporary_directory, "upload")
        get_fingerprints = cache(partial(compute_file_fingerprints, source))  # lazy, since it reads all the weights
        measurements = _stage_upload(artifact, source, staging_directory, results, get_fingerprints)

        def write_card(full_repo_id: str, read_remote_file: FileReader) -> None:
            remote_scores = read_remote_file(SCORES_FILE)
            scores = write_scores(staging_directory, get_fingerprints, measurements.scores, remote_scores)
            revision = destination.tag or destination.revision
            metadata, text = generate_card(
                artifact, staging_directory, replace(measurements, scores=scores), full_repo_id, revision
            )
            remote_card = parse_card(read_remote_file(CARD_FILE), f"The {CARD_FILE} of {full_repo_id!r}")
            card = merge_card(metadata, text, local_card, remote_card, metadata_overrides)
            (staging_directory / CARD_FILE).write_bytes(card.encode())

        write_card(repo_id, lambda name: b"")  # as for an empty repository, so that the checks need no request
        for file in list_files(staging_directory).values():
            if file.suffix not in _UNSCANNED_SUFFIXES and file.name not in _UNSCANNED_FILES:
                require_no_private_data(file.name, file.read_text(encoding="utf-8", errors="replace"))
        commit = None
        if not dry_run:
            repo_id, commit = upload_directory(artifact, staging_directory, destination, write_card)
        file_sizes = {name: file.stat().st_size for name, file in list_files(staging_directory).items()}
        card = (staging_directory / CARD_FILE).read_text(encoding="utf-8")
        return PushResult(repo_id, artifact.kind, file_sizes, card, commit)


def _validate_arguments(directory: Path, destination: Destination) -> None:
    if not directory.is_dir():
        raise InputError(f"{str(directory)!r} is not a directory. Pass that of a model, an adapter or a codebook.")
    try:
        validate_repo_id(destination.repo_id)
    except HFValidationError:
        raise InputError(
            f"{destination.repo_id!r} is not a valid repository id. Use USER/NAME, with letters, digits and -_."
        ) from None
    for name in filter(None, (destination.tag, destination.revision)):
        if ".." in name or not all(character.isalnum() or character in "._-/" for character in name):
            raise InputError(f"{name!r} is not a valid tag or branch name. Use letters, digits and -_./")


def _stage_upload(
    artifact: Artifact,
    source: ModelLocation,
    staging_directory: Path,
    result_paths: ResultPaths,
    get_fingerprints: FingerprintGetter,
) -> Measurements:
    """Stage everything except the card. `source` is the user's directory, which for a merge is the adapter's."""
    staging_directory.mkdir()
    stage_artifact(artifact, staging_directory)
    stage_recipe(Path(source), staging_directory)
    model = run_smoke_test(artifact, staging_directory)
    if artifact.kind == "codebook":
        render_codebook_image(model).save(staging_directory / CODEBOOK_IMAGE_FILE)
        return Measurements(scores=[], reports=collect_codebook_reports(model, Path(source), result_paths), losses={})
    scores = collect_evaluation_scores(Path(source), result_paths, get_fingerprints)
    return Measurements(scores=scores, reports=[], losses=read_final_losses(source))
