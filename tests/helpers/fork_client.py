"""Sends one command to `fork_server.py`, and exits as the command does: python fork_client.py DIRECTORY ARGUMENT..."""

import json
import os
import socket
import sys
from pathlib import Path

STANDARD_STREAMS = (0, 1, 2)


def get_import_time_variables():
    """Return the environment variables that the Hub client reads once, on import."""
    return {name: value for name, value in os.environ.items() if name.startswith("HF_")}


def main(server_directory, arguments):
    if get_import_time_variables() != json.loads((server_directory / "variables.json").read_text()):
        os.execv(sys.executable, [sys.executable, *arguments])  # a forked process would ignore the new values
    request = {"arguments": arguments, "environment": dict(os.environ), "working_directory": os.getcwd()}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(server_directory / "socket"))
        socket.send_fds(connection, [b"\0"], STANDARD_STREAMS)
        connection.sendall(json.dumps(request).encode() + b"\n")
        exit_code = int(connection.recv(16))
    if exit_code < 0:
        os.kill(os.getpid(), -exit_code)
    return exit_code


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
