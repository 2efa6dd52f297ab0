"""Merges the generated card with user-written text and metadata from the local card and the card on the Hub.

A push replaces one marked block and keeps the text around it. The block's start marker lists hashes of what the push
wrote outside the block: the generated metadata and the local card's paragraphs. The next push replaces those unless
they were edited.
"""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import ModelCard, ModelCardData

from pixelvl.hub.cards.licenses import PERMISSIVE_LICENSES
from pixelvl.utils.names import is_path
from pixelvl_core.errors import InputError

logger = logging.getLogger(__name__)

_START_MARKER = "<!-- pixelvl push replaces this block."
_END_MARKER = "<!-- End of the block. -->"
_LICENSE_KEYS = ("license", "license_name", "license_link")
# These describe the uploaded files, so generated values override those of any earlier card.
_DERIVED_KEYS = ("library_name", "pipeline_tag", "base_model", "base_model_relation", "extra_gated_eu_disallowed")
_TRAINER_TAG = "generated_from_trainer"
_PEFT_FOOTER = re.compile(r"### Framework versions\s+(- PEFT \S+\s*)+\Z")


class _UserContent(NamedTuple):
    """The parts of a card that a push preserves, and the hashes in its start marker."""

    metadata: dict[str, Any]
    paragraphs_above: list[str]
    paragraphs_below: list[str]
    marker_hashes: list[str]


def parse_card(content: bytes, name: str) -> ModelCard:
    """Parse a README.md. `name` identifies it in error messages."""
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        return ModelCard(text if text.lstrip().startswith("---") else f"---\n\n---\n{text}")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8. Save it in that encoding.") from error
    except (TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"The metadata at the top of {name} is not valid ({error}). Correct its YAML.") from error


def read_local_card(file: Path) -> ModelCard:
    """Parse `file` if it exists. The text of a card that a `Trainer` generated is omitted, with a warning."""
    card = parse_card(file.read_bytes() if file.is_file() else b"", str(file))
    if _TRAINER_TAG in (card.data.get("tags") or []) and _START_MARKER not in card.text:
        logger.warning("The text of %s is not published. To publish it, remove its tag %s.", file, _TRAINER_TAG)
        card.text = ""
        card.data["tags"].remove(_TRAINER_TAG)
        card.data["model_name"] = None  # the name of the trainer's output directory
    return card


def merge_card(
    generated_metadata: dict[str, Any],
    generated_text: str,
    local_card: ModelCard,
    remote_card: ModelCard,
    metadata_overrides: dict[str, Any],
) -> str:
    """Return the README.md to upload. `metadata_overrides` takes precedence over the local and remote metadata."""
    local = _extract_user_content(local_card)
    remote = _extract_user_content(remote_card)
    metadata, hashes = _merge_metadata(generated_metadata, remote.metadata, local.metadata, metadata_overrides)

    paragraphs_above = remote.paragraphs_above
    copied_paragraphs = [paragraph for paragraph in paragraphs_above if _hash_value(paragraph) in remote.marker_hashes]
    local_paragraphs = local.paragraphs_above + local.paragraphs_below
    if local_paragraphs:  # they replace those that an earlier push copied from the local card
        paragraphs_above = [paragraph for paragraph in paragraphs_above if paragraph not in copied_paragraphs]
        remote_paragraphs = paragraphs_above + remote.paragraphs_below
        copied_paragraphs = [paragraph for paragraph in local_paragraphs if paragraph not in remote_paragraphs]
        paragraphs_above = copied_paragraphs + paragraphs_above
    if any(paragraph.startswith("# ") for paragraph in paragraphs_above):
        generated_text = generated_text.partition("\n")[2]  # without its title
    hashes += [_hash_value(paragraph) for paragraph in copied_paragraphs]
    block = [f"{_START_MARKER} {' '.join(hashes)} -->", generated_text.strip(), _END_MARKER]
    body = "\n\n".join([*paragraphs_above, *block, *remote.paragraphs_below])
    return f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n\n{body}\n"


def _merge_metadata(
    generated: dict[str, Any], remote: dict[str, Any], local: dict[str, Any], overrides: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the merged metadata, in which later arguments win, and the hashes of the items that no user set."""
    if generated.get("license") not in (None, *PERMISSIVE_LICENSES):
        remote = _remove_license_keys(remote)  # a license chosen for earlier weights cannot relax that of these
    merged = dict(generated)
    for user_metadata in (remote, local, overrides):
        if "license" in user_metadata:
            merged = _remove_license_keys(merged)
        merged |= user_metadata
    merged |= {key: generated[key] for key in _DERIVED_KEYS if key in generated}
    merged["tags"] = [tag for metadata in (generated, remote, local, overrides) for tag in metadata.get("tags", [])]
    user_keys = {"tags", *remote, *local, *overrides}.difference(_DERIVED_KEYS)
    return merged, [_hash_value((key, value)) for key, value in merged.items() if key not in user_keys]


def _remove_license_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in _LICENSE_KEYS}


def _extract_user_content(card: ModelCard) -> _UserContent:
    # PEFT saves the Hub client's unedited blank card, followed by its own version.
    blank_text = ModelCard.from_template(ModelCardData()).text.strip()
    text = _PEFT_FOOTER.sub("", card.text.replace(blank_text, ""))
    text_above, _, remainder = text.partition(_START_MARKER)
    marker_hashes = remainder.partition("-->")[0].split()
    text_below = remainder.partition(_END_MARKER)[2]

    metadata = card.data.to_dict()
    metadata["tags"] = [tag for tag in metadata.get("tags", []) if not str(tag).startswith("base_model:")]
    base_model = metadata.get("base_model")
    if isinstance(base_model, str) and is_path(base_model):
        del metadata["base_model"]
    metadata = {key: value for key, value in metadata.items() if _hash_value((key, value)) not in marker_hashes}
    return _UserContent(metadata, _split_paragraphs(text_above), _split_paragraphs(text_below), marker_hashes)


def _split_paragraphs(text: str) -> list[str]:
    return text.strip("\n").split("\n\n") if text.strip() else []


def _hash_value(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]
