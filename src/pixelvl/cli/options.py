"""What several commands share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pixelvl_core.errors import InputError

if TYPE_CHECKING:
    from pixelvl.engine.grammar import Grammar


def get_specified_options(args: argparse.Namespace, but: Sequence[str] = ()) -> dict[str, Any]:
    """The options that have a value, so that the others keep the Python API's defaults."""
    return {name: value for name, value in vars(args).items() if value is not None and name not in ("run", *but)}


def add_output_option(parser: argparse.ArgumentParser, metavar: str = "DIR", **options: Any) -> None:
    parser.add_argument("--out", "--output_dir", "--output-dir", **{"required": True, "metavar": metavar, **options})


def add_base_options(parser: argparse.ArgumentParser, text: str = "an adapter's base model, if it has moved") -> None:
    parser.add_argument("--base", metavar="MODEL", help=text)
    parser.add_argument(
        "--allow-different-base",
        "--allow_different_base",
        action="store_true",
        help="load an adapter on other weights than it was trained on",
    )


def resolve_model_argument(args: argparse.Namespace, name: str = "model") -> None:
    """Turn that argument and the base's options into one `ModelLocation`."""
    from pixelvl.models.serialization.locations import locate_model

    options = vars(args)
    base, allowed = options.pop("base", None), options.pop("allow_different_base", False)
    if options.get(name) is not None:
        options[name] = locate_model(options[name], base, allowed)
    elif base or allowed:
        raise InputError("--base and --allow-different-base go with --model. Add it, or drop them.")


def add_image_options(parser: argparse.ArgumentParser, default: str = "the model's setting") -> None:
    switch = argparse.BooleanOptionalAction
    parser.add_argument(
        "--image-splitting", dest="do_image_splitting", action=switch, help=f"show images in tiles; default: {default}"
    )
    parser.add_argument("--max-tiles", "--max_tiles", type=int, metavar="N", help="split an image into at most N")
    text = "scale an image down to N tokens, for UVU and Qwen"
    parser.add_argument("--max-image-tokens", "--max_image_tokens", type=int, metavar="N", help=text)
    parser.add_argument("--upscaling", dest="do_upscale", action=switch, help="if off, split an image at its own size")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """The options of a command that generates."""
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder or a Hub id")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as stored")
    parser.add_argument(
        "--max-new-tokens", "--max_new_tokens", type=int, metavar="N", help="the token limit, reasoning included"
    )
    text = "on a CPU, round the language model's weights to 8 bits: quicker, and a little less accurate"
    parser.add_argument("--int8", action="store_true", default=None, help=text)
    add_thinking_option(parser, "the mode that the model was trained in, or its chat template's")
    add_image_options(parser)
    add_base_options(parser)


def add_thinking_option(parser: argparse.ArgumentParser, default: str) -> None:
    text = f"whether the model reasons before it answers; default: {default}"
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, help=text)


def add_grammar_options(parser: argparse.ArgumentParser) -> None:
    """The options that restrict an answer."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--schema", metavar="FILE", help="answer with JSON that is valid against this JSON schema")
    group.add_argument("--json", action="store_true", help="answer with a JSON object")
    group.add_argument("--regex", metavar="PATTERN", help="answer with a match of this regular expression")
    group.add_argument("--choices", nargs="+", metavar="TEXT", help="answer with one of these")


def pop_grammar(args: argparse.Namespace) -> "Grammar | None":
    """Remove the options of `add_grammar_options` from `args`, and return their grammar."""
    from pixelvl.tasks.grammar_options import build_grammar

    return build_grammar(*(vars(args).pop(name) for name in ("schema", "json", "regex", "choices")))


def add_media_options(parser: argparse.ArgumentParser) -> None:
    """The options of a command that reads rows."""
    parser.add_argument("--media_root", "--media-root", metavar="DIR", help="where relative media paths start")
    text = "fetch media that rows name by URL"
    parser.add_argument("--allow_urls", "--allow-urls", action="store_true", default=None, help=text)
    add_columns_option(parser)


def add_columns_option(parser: Any) -> None:
    text = "fields that need naming, such as image=photo question=query answer=label ignore=notes,extra"
    parser.add_argument("--columns", nargs="+", action="extend", metavar="ROLE=NAME", help=text)
