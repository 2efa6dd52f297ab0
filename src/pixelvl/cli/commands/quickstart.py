"""`pixelvl quickstart`."""

import argparse
from typing import Any

from pixelvl.cli.options import add_output_option


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("quickstart", help="run the whole job on bundled photographs")
    add_output_option(parser, required=False, help="default: runs/quickstart, numbered if that is taken")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    from pixelvl.outputs import find_unused_path
    from pixelvl.quickstart.job import run_quickstart
    from pixelvl.quickstart.summary import format_summary

    output_directory = args.out or find_unused_path("runs/quickstart")
    return format_summary(run_quickstart(output_directory), output_directory)
