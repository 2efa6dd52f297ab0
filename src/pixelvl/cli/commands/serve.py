"""`pixelvl serve`."""

import argparse
import os
from typing import Any

from pixelvl.cli.options import add_model_options, get_specified_options, resolve_model_argument
from pixelvl_core.errors import InputError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve a model or an adapter with OpenAI's chat API")
    add_model_options(parser)
    text = "also serve this adapter of MODEL, for requests whose model is NAME; may be repeated"
    parser.add_argument("--adapter", action="append", default=[], metavar="NAME=DIR", help=text)
    parser.add_argument("--port", type=int, help="default: 8000")
    parser.add_argument("--host", help="default: 127.0.0.1, this machine alone. Any other needs an API key")
    parser.add_argument("--api-key", metavar="KEY", help="default: PIXELVL_API_KEY, which other users cannot list")
    parser.add_argument("--served-name", metavar="NAME", help="in /v1/models; default: its directory's name")
    parser.add_argument("--batch-size", "--batch_size", type=int, metavar="N", help="default: 8")
    text = "the budget of cached tokens; default: 8,192 times the batch size"
    parser.add_argument("--max-cache-tokens", type=int, metavar="N", help=text)
    text = "requests that may wait or run before further ones get status 429; default: 256"
    parser.add_argument("--max-backlog", type=int, metavar="N", help=text)
    text = "how long running requests may continue after SIGTERM or Ctrl-C; default: 20"
    parser.add_argument("--drain-seconds", type=int, metavar="N", help=text)
    parser.add_argument("--max-request-mb", type=int, metavar="N", help="default: 32")
    parser.add_argument(
        "--allow-urls", "--allow_urls", action="store_true", help="fetch images that requests name by URL"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    adapters = _parse_adapters(vars(args).pop("adapter"))

    from pixelvl.serving import serve

    resolve_model_argument(args)
    args.api_key = args.api_key or os.environ.get("PIXELVL_API_KEY")
    serve(adapters=adapters, **get_specified_options(args))
    return ""


def _parse_adapters(arguments: list[str]) -> dict[str, str]:
    adapters = {}
    for argument in arguments:
        name, _, location = argument.partition("=")
        if not (name and location) or name in adapters:
            raise InputError(f"--adapter is {argument!r}. Use NAME=DIR, with a different name for each adapter.")
        adapters[name] = location
    return adapters
