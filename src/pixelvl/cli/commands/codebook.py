"""`pixelvl codebook`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pixelvl.cli.options import add_base_options, add_columns_option, add_output_option, resolve_model_argument
from pixelvl_core.errors import InputError

_ALGORITHM_OPTIONS = {
    "first_batch": (int, "patches in the first k-means"),
    "sample_size": (int, "S, patches a draw"),
    "cache_size": (int, "alpha, patches in each round's k-means"),
    "tail_threshold": (int, "delta: a cluster with fewer members in a draw keeps them all"),
    "rounds": (int, "T, the most rounds"),
    "kmeans_iterations": (int, "iterations of each k-means"),
    "tolerance": (float, "stop once the centres move less than this"),
    "smallest_side": (int, "images are also sampled scaled down, to about N x N; 1024 keeps their size"),
    "components": (int, "coefficients of a patch on which assignment runs"),
}
_RESUME_EPILOG = "If it stops, the same command resumes it. `accelerate launch -m pixelvl ...` shares it among devices."


def add_parser(commands: Any) -> None:
    group = commands.add_parser("codebook", help="fit, update or inspect a pixel codebook")
    actions = group.add_subparsers(required=True, metavar="ACTION")

    def add_action(
        name: str, run: Callable[[argparse.Namespace], str], help_text: str, epilog: str | None = None
    ) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=help_text, epilog=epilog, argument_default=argparse.SUPPRESS)
        if name != "fit":
            parser.add_argument("codebook", metavar="CODEBOOK", help="a folder or a Hub id")
        add_output_option(parser)
        parser.set_defaults(run=run)
        return parser

    parser = add_action("fit", run_fit, "fit a codebook on images", _RESUME_EPILOG)
    parser.add_argument("--size", type=int, metavar="K", help="the number of codewords")
    _add_fit_options(parser)

    parser = add_action("update", run_update, "adapt a codebook to new images, keeping its ids", _RESUME_EPILOG)
    parser.add_argument("--grow", type=int, metavar="N", help="add N codewords, and leave the old ones as they are")
    parser.add_argument("--refine", action="store_true", help="move the old codewords (the default without --grow)")
    _add_fit_options(parser)

    _add_source_options(add_action("report", run_report, "measure a codebook on images, as JSON and a page"), "500")

    parser = add_action("attach", run_attach, "give a model an updated codebook, keeping its trained pixel head")
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter")
    add_base_options(parser)
    parser.add_argument("--head-type", choices=["structured", "free"], help="of a new head (default: structured)")
    parser.add_argument(
        "--new-head", action="store_true", help="discard the pixel head, as an unrelated codebook needs"
    )


def _add_source_options(parser: argparse.ArgumentParser, default_max_images: str) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an image folder, a chat data file, or a local or Hub dataset")
    parser.add_argument("--max-images", type=int, metavar="N", help=f"use at most N (default: {default_max_images})")
    parser.add_argument("--seed", type=int)
    group = parser.add_argument_group("Datasets")
    group.add_argument("--split", metavar="NAME", help="default: train")
    group.add_argument("--subset", metavar="NAME", help="the dataset's configuration")
    group.add_argument("--column", metavar="NAME", help="default: the chat's images, or the first column of images")
    add_columns_option(group)
    group.add_argument("--streaming", action="store_true", help="read only the rows that are needed")


def _add_fit_options(parser: argparse.ArgumentParser) -> None:
    _add_source_options(parser, "2 K, and at least 4,096")
    parser.add_argument("--recipe", help="a YAML file of these options, or `paper` for a fit; flags override it")
    group = parser.add_argument_group("Algorithm 1 (the defaults follow K and the data)")
    for name, (value_type, help_text) in _ALGORITHM_OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=value_type, metavar="N", help=help_text)
    group.add_argument("--backend", choices=["native", "faiss"], help="of the assignment (default: native)")
    group = parser.add_argument_group("The machine")
    group.add_argument("--memory-gb", type=float, metavar="GB", help="for images and patches (default: 4 a process)")
    group.add_argument("--workers", type=int, metavar="N", help="processes that decode (default: one a core, up to 16)")
    group.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")


def run_fit(args: argparse.Namespace) -> str:
    options = _resolve_fit_options(args)
    if "size" not in options:
        raise InputError("The number of codewords is missing. Add --size K, or a --recipe that has it.")
    from pixelvl.codebooks.builder import make_codebook

    return _format_saved_message(make_codebook(**options), args.out)


def run_update(args: argparse.Namespace) -> str:
    options = _resolve_fit_options(args)
    from pixelvl.codebooks.builder import make_updated_codebook

    options.setdefault("refine", "grow" not in options)
    return _format_saved_message(make_updated_codebook(**options), args.out)


def run_report(args: argparse.Namespace) -> str:
    from pixelvl.codebooks.report import save_report

    result = save_report(**_get_options(args))
    psnr = "infinite" if result["psnr"] is None else f"{result['psnr']:.2f} dB"
    usage_text = f"{result['usage']['used_codes']:,} of {result['codebook_size']:,} codes used"
    page = Path(args.out, "report.html")
    return f"PSNR {psnr}, SSIM {result['ssim']:.3f}, {usage_text} on {_format_image_count(result)}. See {page}"


def run_attach(args: argparse.Namespace) -> str:
    from pixelvl.building import attach_codebook

    resolve_model_argument(args)
    attach_codebook(**_get_options(args))
    return f"Saved the model with its new codebook to {args.out}"


def _read_codebook_recipe(name: str) -> dict[str, Any]:
    from pixelvl.utils.recipe_files import convert_whole_float, read_recipe

    settings: dict[str, Any] = {}
    for key, value in read_recipe(name, "codebook").items():
        option = str(key).replace("-", "_")
        if option in settings:
            raise InputError(f"{name} sets {option!r} twice, with hyphens and with underscores. Remove one.")
        settings[option] = value
    numeric_options = {*_ALGORITHM_OPTIONS, "size", "grow", "seed", "max_images", "memory_gb", "workers"}
    other_options = {"backend", "device", "refine", "split", "subset", "column", "streaming"}
    if unknown := settings.keys() - numeric_options - other_options:
        raise InputError(f"{name} sets {min(unknown)!r}, which no recipe can. See `pixelvl codebook fit --help`.")
    return {key: convert_whole_float(value) for key, value in settings.items()}


def _get_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name != "run"}


def _resolve_fit_options(args: argparse.Namespace) -> dict[str, Any]:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # torch's idle threads would otherwise spin while ours work
    options = _get_options(args)
    recipe = _read_codebook_recipe(options.pop("recipe")) if "recipe" in options else {}
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    return recipe | options | {"distributed": is_distributed}


def _format_saved_message(codebook: Any, out: str) -> str:
    return f"Saved {len(codebook.codewords):,} codewords from {_format_image_count(codebook.config.fit)} to {out}"


def _format_image_count(record: dict[str, Any]) -> str:
    skipped = f" ({record['skipped_images']:,} unreadable skipped)" if record["skipped_images"] else ""
    return f"{record['images']:,} images{skipped}"
