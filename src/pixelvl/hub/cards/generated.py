"""Renders the generated metadata and text of a card."""

import json
import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import transformers
import yaml
from huggingface_hub import EvalResult
from huggingface_hub.repocard_data import eval_results_to_model_index

from pixelvl.codebooks.report_page import format_psnr
from pixelvl.hub.artifact import RECIPE_FILE, Artifact
from pixelvl.hub.cards.licenses import resolve_inherited_license
from pixelvl.hub.cards.results import CODEBOOK_IMAGE_FILE
from pixelvl.hub.privacy import remove_local_settings
from pixelvl.models.families import get_model_family
from pixelvl.models.serialization.pixel_head_files import read_pixel_config
from pixelvl.models.serialization.provenance import get_derived_sources
from pixelvl.models.serialization.task_file import TASK_FILE
from pixelvl_core.pretrained.licenses import find_license_files
from pixelvl_core.storage.formats import read_json

_PIPELINE_TAG = "image-text-to-text"
_METHOD_DESCRIPTIONS = {
    "uvu": "UVU: a vision tower and a language model that can also learn to predict each next patch's pixel code",
    "haplovl": "HaploVL: one transformer over text and the raw patches of images and videos",
}


@dataclass(frozen=True)
class Measurements:
    """The evaluation scores, codebook reports and final held-out losses that a card shows."""

    scores: list[dict[str, Any]]
    reports: list[dict[str, Any]]
    losses: dict[str, float]


def generate_card(
    artifact: Artifact, staging_directory: Path, measurements: Measurements, repo_id: str, revision: str | None
) -> tuple[dict[str, Any], str]:
    """Return the card's metadata and its Markdown text."""
    config, base = artifact.location.config, artifact.location.base
    model_type = config.model_type
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["pixelvl", model_type]}
    sources: list[dict[str, str]] = []
    is_stock = artifact.kind != "codebook" and not get_model_family(config).needs_remote_code
    if artifact.kind == "codebook":
        recipe = yaml.safe_dump(remove_local_settings(config.fit), default_flow_style=None) if config.fit else ""
        metadata["pipeline_tag"] = "image-feature-extraction"
    else:
        recipe_file = staging_directory / RECIPE_FILE
        recipe = recipe_file.read_text(encoding="utf-8") if recipe_file.exists() else ""
        config = read_pixel_config(artifact.location)  # type: ignore[assignment]
        sources = (get_derived_sources(base, config) if base else config.sources) or []
        files_url = f"https://huggingface.co/{repo_id}/blob/{revision or 'main'}"
        metadata["pipeline_tag"] = _PIPELINE_TAG
        metadata |= resolve_inherited_license(sources, staging_directory, files_url)
        metadata |= _build_model_index(repo_id, measurements.scores)
        source_ids = [source["id"] for source in sources if source.get("id", repo_id) != repo_id]
        if base:
            metadata |= {"library_name": "peft", "base_model": base, "base_model_relation": "adapter"}
        elif source_ids:
            metadata |= {"base_model": source_ids, "base_model_relation": "finetune"}
    text = _load_template().render(
        kind=artifact.kind,
        base=base,
        config=config,
        method=_METHOD_DESCRIPTIONS.get(model_type, f"tuned {model_type} model"),
        is_stock=is_stock,
        task=read_json(staging_directory / TASK_FILE),
        repo_id=repo_id,
        revision=revision,
        transformers=transformers.__version__,
        codebook_image=CODEBOOK_IMAGE_FILE,
        scores=measurements.scores,
        reports=measurements.reports,
        losses=measurements.losses,
        recipe=recipe.strip(),
        sources=sources,
        license_files=[file.name for file in find_license_files(staging_directory)],
        eu_excluded=metadata.get("extra_gated_eu_disallowed"),
    )
    return metadata, text


def _build_model_index(repo_id: str, scores: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the `model-index` metadata. The Hub shows it without row counts, so runs with `--limit` are excluded."""
    results = [
        EvalResult(_PIPELINE_TAG, score["data"], score["data"], score["metric"], score["value"])
        for score in scores
        if not score["limited"]
    ]
    return {"model-index": eval_results_to_model_index(repo_id.rpartition("/")[2], results)} if results else {}


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True)
    environment.filters |= {"text": _escape_markdown, "literal": json.dumps, "decibels": format_psnr}
    return environment.from_string(files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8"))


def _escape_markdown(value: object) -> str:
    """Escape `value` as one line of literal text. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
