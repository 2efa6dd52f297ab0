"""`pixelvl push`."""

import argparse

from pixelvl.cli.options import add_base_options, get_specified_options
from pixelvl.utils.terminal import escape_control_characters, format_table


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("push", help="publish a model, an adapter or a codebook on the Hub")
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("repo_id", metavar="REPO_ID", help="such as my-name/my-model")
    parser.add_argument("--public", action="store_true", help="default: private")
    parser.add_argument("--dry-run", action="store_true", help="check, and list the files, but upload nothing")
    parser.add_argument("--show-card", action="store_true", help="also print the card")
    parser.add_argument("--merge", action="store_true", help="publish an adapter and its base as one model")
    parser.add_argument("--export", action="store_true", help="publish the result of `pixelvl export`")
    add_base_options(parser, "the repository of an adapter's base; with --merge or --export, also a directory")
    parser.add_argument("--revision", metavar="BRANCH", help="created if it does not exist; default: main")
    parser.add_argument("--tag", help="a new tag for the commit")
    parser.add_argument("--message", dest="commit_message", metavar="TEXT", help="the commit's message")
    parser.add_argument("--create-pr", action="store_true", help="open a pull request instead of a commit")
    parser.add_argument("--license", metavar="ID", help="such as apache-2.0; default: inherited from the sources")
    parser.add_argument(
        "--results", nargs="+", action="extend", metavar="DIR", help="`eval` or `codebook report` output, for the card"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    from pixelvl.hub import push_to_hub

    result = push_to_hub(**get_specified_options(args, but=["show_card"]))
    sections = [escape_control_characters(result.card)] if args.show_card else []
    sizes = [*result.files.items(), ("total", sum(result.files.values()))]
    sections.append(format_table([(name, f"{size:,} bytes") for name, size in sizes]))
    description = f"the {result.kind} to {result.repo_id} ({'public' if args.public else 'private'})"
    if result.commit:
        sections.append(f"Pushed {description}: {result.commit.pr_url or result.commit.commit_url}")
    else:
        sections.append(f"Would push {description}.")
    return "\n".join(sections)
