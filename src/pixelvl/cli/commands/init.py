"""`pixelvl init`."""

import argparse
from typing import Any

from pixelvl.cli.options import add_image_options, add_output_option


def add_parser(commands: Any) -> None:
    models = commands.add_parser("init", help="start a model from pretrained ones").add_subparsers(required=True)
    parser = _add_model_parser(models, "UVU", "a SigLIP, SigLIP-2, CLIP or DINOv2 tower")
    parser.add_argument("--merge-size", type=int, metavar="M", help="tower patches along a token's side (default: 2)")
    parser.add_argument(
        "--keep-aspect-ratio",
        action=argparse.BooleanOptionalAction,
        help="one view in the image's own shape; on by default, except with --from-vlm, whose sources saw squares",
    )
    parser = _add_model_parser(models, "HaploVL", "a CLIP or SigLIP ViT")
    parser.add_argument("--from-official", metavar="ID", help="a checkpoint that HaploVL's authors released")


def _add_model_parser(models: Any, name: str, vision_help: str) -> Any:
    parser = models.add_parser(name.lower(), help=f"start a {name}", argument_default=argparse.SUPPRESS)
    parser.add_argument("--from-vlm", metavar="ID", help="a trained SmolVLM, SmolVLM2 or Idefics3")
    parser.add_argument("--vision", metavar="ID", help=vision_help)
    parser.add_argument("--llm", metavar="ID", help="a Llama-family or Qwen language model")
    parser.add_argument("--codebook", metavar="DIR", help="adds the pixel head, which pixel supervision needs")
    add_output_option(parser)
    add_image_options(parser, "the source's setting")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of the saved weights (default: float32, or a released model's)",
    )
    parser.set_defaults(run=run, name=name)
    return parser


def run(args: argparse.Namespace) -> str:
    import torch

    from pixelvl.building import make_haplovl, make_uvu
    from pixelvl.loading import load_processor
    from pixelvl.models.image_options import describe_image_settings

    options = {name: value for name, value in vars(args).items() if name not in ("run", "name")}
    if "dtype" in options:
        options["dtype"] = getattr(torch, options["dtype"])
    (make_uvu if args.name == "UVU" else make_haplovl)(**options)
    return f"Saved a {args.name} to {args.out}\nImages: {describe_image_settings(load_processor(args.out))}."
