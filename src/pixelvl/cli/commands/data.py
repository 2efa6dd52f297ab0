"""`pixelvl data`."""

import argparse

from pixelvl.cli.options import (
    add_base_options,
    add_media_options,
    add_output_option,
    add_thinking_option,
    resolve_model_argument,
)


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    actions = commands.add_parser("data", help="check training data, or make grounding questions").add_subparsers(
        required=True
    )
    parser = actions.add_parser("check", help="count the rows, name the bad ones and show what is trained on")
    parser.add_argument("source", metavar="SOURCE", help="a data file, a directory or a Hub dataset")
    parser.add_argument("--model", metavar="DIR", help="count and show this model's tokens")
    add_base_options(parser)
    parser.add_argument("--split", metavar="NAME", help="default: train, or else a held-out one")
    parser.add_argument("--prompt", metavar="TEXT", help="the question, or a line to add to each row's own")
    add_media_options(parser)
    add_thinking_option(parser, "on if the rows have reasoning")
    parser.add_argument("--max_length", "--max-length", type=int, metavar="N", help="default: the model's context")
    parser.add_argument("--num_frames", "--num-frames", type=int, metavar="N", help="the most frames of a video")
    parser.set_defaults(run=run_check)

    parser = actions.add_parser("grounding", help="turn COCO's boxes into referring and detection questions")
    parser.add_argument("annotations", metavar="INSTANCES", help="such as annotations/instances_val2017.json")
    add_output_option(parser, "FILE", help="a new .jsonl file")
    parser.add_argument("--task", choices=["referring", "detection"], help="default: both")
    parser.set_defaults(run=run_grounding)


def run_grounding(args: argparse.Namespace) -> str:
    from pixelvl.data.grounding_file import write_grounding

    return f"Wrote {write_grounding(args.annotations, args.out, args.task):,} questions to {args.out}"


def run_check(args: argparse.Namespace) -> tuple[str, int]:
    from pixelvl.data.check import check_data

    resolve_model_argument(args)
    report, error_count = check_data(**{name: value for name, value in vars(args).items() if name != "run"})
    return report, int(error_count > 0)
