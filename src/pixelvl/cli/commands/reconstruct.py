"""`pixelvl reconstruct`."""

import argparse
from typing import Any

from pixelvl.cli.options import (
    add_base_options,
    add_image_options,
    add_output_option,
    get_specified_options,
    resolve_model_argument,
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("reconstruct", help="draw an image, its codebook version and the model's version")
    parser.add_argument("model", metavar="MODEL", help="a model with a codebook, or an adapter on one")
    parser.add_argument("image", metavar="IMAGE")
    add_output_option(parser, "FILE", help="a new picture file, such as out.png")
    parser.add_argument("--likeliest", action="store_true", help="draw each likeliest code, and not the expected patch")
    add_image_options(parser)
    add_base_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    from pixelvl.visualization.reconstruction import save_reconstruction

    resolve_model_argument(args)
    result = save_reconstruction(**get_specified_options(args))
    matches = int((result.codes == result.predicted_codes).sum())
    return (
        f"Saved {args.out}. PSNR is {result.codebook_psnr:.1f} dB for the codebook and {result.model_psnr:.1f} dB for "
        f"the model, which predicted {matches} of {result.codes.numel()} codes exactly."
    )
