"""`pixelvl chat`."""

import argparse
import sys
from typing import Any

from pixelvl.cli.options import add_grammar_options, add_model_options, pop_grammar, resolve_model_argument
from pixelvl.utils.names import require_file
from pixelvl_core.errors import InputError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("chat", help="answer one prompt, or hold a conversation")
    add_model_options(parser)
    add_grammar_options(parser)
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="may be repeated")
    parser.add_argument("--video", action="append", default=[], metavar="FILE")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and stop")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--num-frames", "--num_frames", type=int, metavar="N", help="the most frames of a video")
    parser.add_argument("--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, metavar="N", help="for a temperature above 0")
    parser.add_argument("--compile", action="store_true", help="decode faster, after compiling for a minute or so")
    parser.set_defaults(run=run, stdout=sys.stdout)  # the real one: a command runs with it redirected


def run(args: argparse.Namespace) -> str:
    if args.temperature and not args.temperature >= 1e-4:
        raise InputError(f"--temperature is {args.temperature}. Use 0, or 0.0001 and more.")
    for file in [*args.image, *args.video]:  # before the seconds that loading takes
        require_file(file)
    grammar = pop_grammar(args)

    import torch

    from pixelvl.generation.chat import Chat
    from pixelvl.generation.console import Console
    from pixelvl.loading import load_for_inference
    from pixelvl.models.image_options import IMAGE_OPTIONS

    resolve_model_argument(args)
    options = {"temperature": args.temperature, "max_new_tokens": args.max_new_tokens, "grammar": grammar}
    loading = {name: getattr(args, name) for name in (*IMAGE_OPTIONS, "int8", "thinking")}
    loaded = load_for_inference(args.model, args.dtype, **loading)
    chat = Chat(*loaded, system=args.system, num_frames=args.num_frames, compile=args.compile, **options)
    if args.seed is not None:
        torch.manual_seed(args.seed % 2**64)
    console = Console(chat, args.stdout, sys.stderr, args.image, args.video)
    if args.prompt is None:
        console.run_conversation()
    else:
        console.answer_message(args.prompt)
    return ""
