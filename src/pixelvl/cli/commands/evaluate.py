"""`pixelvl eval` and `pixelvl compare`."""

import argparse
import json

from pixelvl.cli.options import (
    add_media_options,
    add_model_options,
    add_output_option,
    get_specified_options,
    resolve_model_argument,
)
from pixelvl.utils.extras import require_extra
from pixelvl_core.errors import InputError

# The options that apply to only one of --data and --tasks.
_EXCLUSIVE_OPTIONS = {
    "data": (
        *("task", "schema", "box_format", "constrain", "scorer", "instruction", "prompt", "split"),
        *("allow_urls", "media_root", "columns", "max_bad_share"),
    ),
    "tasks": ("include_path", "local_data", "clean_answers"),
}


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("eval", help="score a model on your data, or on the papers' benchmarks")
    add_model_options(parser)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--data", metavar="SOURCE", help="rows whose last assistant turn is the reference")
    inputs.add_argument("--tasks", nargs="+", metavar="NAMES", help="lmms-eval's tasks, or the groups uvu and haplovl")
    add_output_option(parser, help="the same command resumes an unfinished run")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first rows")
    parser.add_argument("--batch-size", "--batch_size", type=int, metavar="N", help="default: 8")
    add_task_options(parser)
    parser.add_argument(
        "--constrain",
        action=argparse.BooleanOptionalAction,
        help="restrict answers to the task's classes, schema or box format; default: on",
    )
    parser.add_argument(
        "--scorer",
        metavar="NAME|FILE.py:FUNCTION",
        help="a built-in scorer, such as relaxed or anls, or your own; default: chosen from the rows",
    )
    parser.add_argument("--instruction", metavar="TEXT", help="a line to add to every question")
    parser.add_argument("--prompt", metavar="TEXT", help="the question, or a line to add to each row's own")
    parser.add_argument("--split", metavar="NAME", help="default: a held-out one")
    add_media_options(parser)
    parser.add_argument("--max_bad_share", "--max-bad-share", type=float, metavar="FRACTION", help="default: 0.01")
    parser.add_argument("--include-path", metavar="DIR", help="with --tasks: task files of your own")
    parser.add_argument("--local-data", metavar="DIR", help="with --tasks: copies of datasets, under their Hub ids")
    parser.add_argument(
        "--clean-answers",
        action=argparse.BooleanOptionalAction,
        help="with --tasks: turn `Answer: B.` into `B` before it is scored; default: on",
    )
    parser.set_defaults(run=run_evaluation)

    parser = commands.add_parser("compare", help="compare two runs of `eval --data`, with a paired interval")
    parser.add_argument("first", metavar="DIR")
    parser.add_argument("second", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.set_defaults(run=run_compare)


def add_task_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", choices=["text", "classification", "extraction", "detection"], help="default: inferred from the rows"
    )
    parser.add_argument("--schema", metavar="FILE", help="the JSON schema; default: the model's, or inferred")
    add_box_format_option(parser)


def add_box_format_option(parser: argparse.ArgumentParser) -> None:
    names = ["fractions", "qwen3_vl", "qwen2_5_vl", "qwen2_vl"]
    parser.add_argument("--box-format", "--box_format", choices=names, help="default: the model's own")


def run_evaluation(args: argparse.Namespace) -> str:
    other_mode = "tasks" if args.data else "data"
    for name in _EXCLUSIVE_OPTIONS[other_mode]:
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} goes with --{other_mode}. Drop it.")
    resolve_model_argument(args)
    options = get_specified_options(args)

    from pixelvl.evaluation.tables import format_results_table, format_tasks_table

    if args.tasks:
        require_extra("eval", "lmms_eval")
        from pixelvl.evaluation.harness.run import evaluate_tasks

        return format_tasks_table(evaluate_tasks(**options))
    from pixelvl.evaluation.run import evaluate_data

    return format_results_table(evaluate_data(**options))


def run_compare(args: argparse.Namespace) -> str:
    from pixelvl.evaluation.comparison import compare_runs
    from pixelvl.evaluation.tables import format_comparison_table

    comparison = compare_runs(args.first, args.second)
    return json.dumps(comparison, indent=2) if args.json else format_comparison_table(comparison)
