"""`pixelvl demo`."""

import argparse

from pixelvl.cli.options import add_model_options, get_specified_options, resolve_model_argument
from pixelvl.utils.extras import require_extra


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("demo", help="try a model in the browser")
    add_model_options(parser)
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")
    parser.add_argument("--host", help="default: 127.0.0.1 (loopback only). The demo has no login")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    require_extra("demo", "gradio")

    from pixelvl.demo import serve

    resolve_model_argument(args)
    serve(**get_specified_options(args))
    return ""
