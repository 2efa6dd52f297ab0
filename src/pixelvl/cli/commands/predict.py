"""`pixelvl predict`."""

import argparse

from pixelvl.cli.commands.evaluate import add_box_format_option
from pixelvl.cli.options import (
    add_grammar_options,
    add_media_options,
    add_model_options,
    add_output_option,
    get_specified_options,
    resolve_model_argument,
)


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("predict", help="answer a directory of images or videos, or rows without answers")
    add_model_options(parser)
    parser.add_argument("--data", required=True, metavar="SOURCE", help="a directory, a data file or a Hub dataset")
    parser.add_argument("--prompt", metavar="TEXT", help="the question, or a line to add to each row's own")
    add_output_option(
        parser, "FILE", help="a new .jsonl, .csv or .parquet file; the same command resumes a stopped run"
    )
    add_grammar_options(parser)
    parser.add_argument("--draw", metavar="DIR", help="a new directory, for each image with its predicted boxes")
    add_box_format_option(parser)
    parser.add_argument("--limit", type=int, metavar="N", help="only the first rows")
    parser.add_argument("--batch-size", "--batch_size", type=int, metavar="N", help="default: 8")
    parser.add_argument("--split", metavar="NAME", help="default: a held-out one, or else train")
    add_media_options(parser)
    parser.add_argument("--max_bad_share", "--max-bad-share", type=float, metavar="FRACTION", help="default: 0.01")
    parser.set_defaults(run=run_prediction)


def run_prediction(args: argparse.Namespace) -> str:
    from pixelvl.evaluation.prediction import predict

    resolve_model_argument(args)
    counts = predict(**get_specified_options(args))
    notes = {
        "answered": f"Wrote {counts['answered']:,} answer(s) to {args.out}.",
        "cut_short": f"{counts['cut_short']:,} were cut short at --max-new-tokens, and are marked.",
        "skipped": f"{counts['skipped']:,} row(s) could not be used; their prediction_error has the reason.",
    }
    return " ".join(note for name, note in notes.items() if counts[name])
