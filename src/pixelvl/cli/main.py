"""The entry point. Results go to standard output, and progress and errors to standard error."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from importlib import import_module

from pixelvl import __version__
from pixelvl.cli.commands import (
    chat,
    codebook,
    data,
    demo,
    env,
    evaluate,
    export,
    init,
    merge,
    predict,
    push,
    quickstart,
    reconstruct,
    selftest,
    serve,
    train,
)
from pixelvl.utils.terminal import escape_control_characters
from pixelvl_core.errors import InputError

_MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `pixelvl` command.

    Args:
        argv: The arguments after the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    parser = argparse.ArgumentParser(prog="pixelvl", description="Pixel-supervised vision-language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    building_commands = (quickstart, codebook, init, data, train, merge, export, push)
    for command in (*building_commands, chat, predict, serve, reconstruct, evaluate, demo, selftest, env):
        command.add_parser(commands)
    args, unparsed_arguments = parser.parse_known_args(argv)
    if unparsed_arguments and args.run is not train.run:
        parser.error(f"unrecognized arguments: {' '.join(unparsed_arguments)}")
    _configure_libraries()
    try:
        with _pause_garbage_collection():
            if args.run is train.run:
                args = train.parse_arguments(unparsed_arguments)
            if "model" in args:
                import_module("pixelvl.loading")  # imports torch, transformers and PEFT
        with _configure_hub_client(args), redirect_stdout(sys.stderr):  # libraries print their progress
            result = args.run(args)
    except (InputError, OSError) as error:
        message = _replace_parameters_with_flags(str(error))
        print(f"error: {escape_control_characters(message)}", file=sys.stderr)
        return 1
    except (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)):
        print("error: Out of memory. Use a smaller batch, fewer tiles or frames, or bfloat16.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    result, status = result if isinstance(result, tuple) else (result, 0)
    if result and os.environ.get("RANK", "0") == "0":
        print(result)
    return status


def _replace_parameters_with_flags(message: str) -> str:
    """Rewrite `name=True` in a library error as the equivalent command-line flag."""
    for name in ("allow_different_base", "new_head"):
        message = message.replace(f"{name}=True", f"--{name.replace('_', '-')}")
    return message


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports allocate a million permanent objects, and scanning those repeatedly costs about a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _configure_hub_client(args: argparse.Namespace) -> AbstractContextManager[None]:
    if args.run is push.run:  # an upload has no cache to fall back on, and retries by itself
        return nullcontext()
    from pixelvl.cli.hub_client import use_cache_if_hub_unreachable

    return use_cache_if_hub_unreachable()


def _limit_hub_timeouts() -> None:
    """Clamp the Hub client's timeouts, since a very large value raises `OverflowError` in its HTTP library."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        seconds = os.environ.get(name, "").strip()
        if seconds.isdecimal() and int(seconds) > _MAX_HUB_TIMEOUT_SECONDS:
            os.environ[name] = str(_MAX_HUB_TIMEOUT_SECONDS)


def _configure_libraries() -> None:
    """Set the environment variables that the libraries read on import."""
    _limit_hub_timeouts()
    warnings.filterwarnings("ignore", ".*decompression bomb")  # images have a limit of ours, with its own message
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # on Linux, large tensors then cause far fewer page faults
    # Load reports run to pages about weights left out on purpose. A missing weight is an error of ours.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The libraries' bars show only for work that takes a while, and are not redrawn into a log file all the time.
    os.environ.setdefault("TQDM_DELAY", "2" if sys.stderr.isatty() else "30")
    os.environ.setdefault("TQDM_MININTERVAL", "0.1" if sys.stderr.isatty() else "30")
