"""`pixelvl merge`."""

import argparse

from pixelvl.cli.options import add_base_options, add_output_option, resolve_model_argument


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("merge", help="save an adapter and its base as one model")
    parser.add_argument("adapter", metavar="ADAPTER")
    add_output_option(parser)
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: the base's for a stock model, otherwise float32",
    )
    add_base_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    import torch

    from pixelvl.building import merge_adapter

    resolve_model_argument(args, "adapter")
    divergence = merge_adapter(args.adapter, args.out, dtype=args.dtype and getattr(torch, args.dtype))
    return f"Saved the merged model to {args.out}\n{divergence.format_summary()}"
