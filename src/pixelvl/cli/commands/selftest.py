"""`pixelvl selftest`."""

import argparse
from typing import Any

from pixelvl.cli.commands import env


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("selftest", help="check each path on this device, with no network and no data")
    parser.add_argument("--only", metavar="TEXT", help="run the checks that have this in their name")
    parser.add_argument("--benchmark", action="store_true", help="also time the search, a step and decoding")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> tuple[str, int]:
    from pixelvl.selftest.report import run_benchmarks, run_checks

    check_report, failure_count = run_checks(args.only)
    sections = [env.run(args), check_report]
    if args.benchmark:
        sections.append(run_benchmarks())
    exit_status = 1 if failure_count else 0
    return "\n\n".join(sections), exit_status
