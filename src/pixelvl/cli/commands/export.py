"""`pixelvl export`."""

import argparse
import os
import shlex

from pixelvl.cli.options import add_base_options, add_output_option, resolve_model_argument
from pixelvl.export.gguf.quantization import QUANTIZATIONS
from pixelvl_core.errors import InputError


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("export", help="save a plain checkpoint or GGUF files that other engines load")
    parser.add_argument(
        "model", metavar="MODEL", help="a tuned stock model, a UVU from --from-vlm, or an adapter on one"
    )
    add_output_option(parser)
    parser.add_argument(
        "--format",
        choices=["transformers", "gguf"],
        default="transformers",
        help="gguf is for llama.cpp and Ollama; default: transformers",
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: as stored, or to suit --quantization"
    )
    parser.add_argument(
        "--quantization", type=str.lower, choices=QUANTIZATIONS, help="the GGUF weight type; default: f16"
    )
    parser.add_argument(
        "--llama-cpp",
        "--llama_cpp",
        metavar="DIR",
        help="a checkout of llama.cpp; default: LLAMA_CPP_DIR, or an installed converter",
    )
    add_base_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    if args.format != "gguf" and (args.quantization or args.llama_cpp):
        raise InputError("--quantization and --llama-cpp apply only to GGUF files. Add --format gguf.")

    import torch

    from pixelvl.export.gguf.checkpoint import SERVER_SCRIPT, export_gguf
    from pixelvl.export.stock_checkpoint import export_model

    resolve_model_argument(args)
    dtype = args.dtype and getattr(torch, args.dtype)
    if args.format == "transformers":
        divergence = export_model(args.model, args.out, dtype=dtype)
        return f"Exported to {args.out}\n{divergence.format_summary()}"
    divergence = export_gguf(
        args.model, args.out, quantization=args.quantization, dtype=dtype, llama_cpp=args.llama_cpp
    )
    script, modelfile = (shlex.quote(os.path.join(args.out, name)) for name in (SERVER_SCRIPT, "Modelfile"))
    return (
        f"Exported to {args.out}\n"
        f"{divergence.format_summary()} This excludes quantization.\n"
        f"llama.cpp: sh {script}\n"
        f"Ollama: ollama create tuned -f {modelfile}"
    )
