"""A replacement for `sys.executable` that skips the libraries' imports, which take most of a short process's time.

A server imports the libraries once, and forks a process for each command. That process gets the caller's arguments,
environment, working directory and standard streams, and imports this project itself. Under `torchrun` and
`accelerate launch`, the ranks are forked too.

Use `sys.executable` to test imports, logging settings, signals or interpreter shutdown. Forked processes also share one
hash seed, so at least one distributed test must use it.
"""

import atexit
import gc
import json
import multiprocessing
import os
import runpy
import shlex
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

from fork_client import STANDARD_STREAMS, get_import_time_variables

PRELOADED_IMPORTS = """
import accelerate.commands.launch, datasets, matplotlib.figure, numba, peft, torchvision.transforms.v2
import torch._inductor.compile_fx, torch.distributed.fsdp, torch.distributed.run
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTTrainer
"""


@cache
def get_forking_python():
    """Start the server on the first call, and return the path of an executable that takes Python's arguments."""
    if sys.platform != "linux":  # forking after these imports is unsafe on macOS
        return sys.executable
    directory = Path(tempfile.mkdtemp(prefix="fork-server-"))
    client_command = [sys.executable, "-I", "-S", Path(__file__).with_name("fork_client.py"), directory]
    executable = directory / "python"
    executable.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, client_command))} "$@"\n')
    executable.chmod(0o700)
    (directory / "variables.json").write_text(json.dumps(get_import_time_variables()))

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    server = subprocess.Popen([sys.executable, __file__, directory], env=environment, stdout=subprocess.PIPE)
    atexit.register(shutil.rmtree, directory)
    atexit.register(server.wait)
    atexit.register(server.kill)
    with server.stdout:
        assert server.stdout.readline() == b"ready\n", "The fork server failed to start."
    return str(executable)


class ForkServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    def __init__(self, directory):
        super().__init__(str(directory / "socket"), CommandHandler)
        self.executable = directory / "python"
        self.parent_pid = os.getppid()

    def service_actions(self):
        super().service_actions()
        if os.getppid() != self.parent_pid:  # pytest was killed
            sys.exit()


class CommandHandler(socketserver.StreamRequestHandler):
    def handle(self):
        """Run one command, and reply with its exit code. Kill it if the client exits first."""
        _, descriptors, _, _ = socket.recv_fds(self.connection, 1, len(STANDARD_STREAMS))
        request = json.loads(self.rfile.readline())
        request["environment"]["PYTHON_EXEC"] = str(self.server.executable)  # torchrun's interpreter for its ranks
        process = multiprocessing.get_context("fork").Process(target=run_command, args=[descriptors], kwargs=request)
        process.start()
        while process.is_alive():
            if self.connection in wait([self.connection, process.sentinel], timeout=0.1):
                process.kill()
                return
        self.wfile.write(str(process.exitcode).encode())


def run_command(descriptors, arguments, environment, working_directory):
    """Do what `python ARGUMENTS` does, for a script, `-m MODULE` or `-c CODE`."""
    for descriptor, stream in zip(descriptors, STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    # As in a new interpreter, the start method is unset and the generators are seeded at random.
    multiprocessing.set_start_method(None, force=True)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()

    if arguments[0] == "-u":
        sys.stdout.reconfigure(write_through=True)
        arguments = arguments[1:]
    python_path = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:1] = [working_directory, *map(os.path.abspath, python_path)]
    match arguments:
        case ["-m", module, *program_arguments]:
            sys.argv = [module, *program_arguments]
            sys.modules.pop(module, None)  # `runpy` warns about a module that is already imported
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *program_arguments]:
            sys.argv = ["-c", *program_arguments]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            sys.path[0] = str(Path(script).absolute().parent)
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    exec(PRELOADED_IMPORTS, {})
    gc.freeze()  # a collection in a forked process would otherwise copy every page that holds an object
    gc.enable()
    with ForkServer(Path(sys.argv[1])) as fork_server:
        os.write(1, b"ready\n")
        fork_server.serve_forever()
