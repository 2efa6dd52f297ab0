"""The other tests rely on a forked process behaving as a new interpreter does."""

import os
import subprocess
import sys

import pytest

from fork_server import get_forking_python

pytestmark = pytest.mark.slow

ECHO_PROGRAM = """
import os, sys
print(__name__, sys.argv[1:], os.getcwd(), os.environ["GREETING"], input())
sys.exit("failed")
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["program.py", "a b"],
        ["-u", "-m", "program", "--flag"],
        ["-c", ECHO_PROGRAM, "a"],
        ["-c", "import os; os._exit(9)"],
        ["-c", "import os; os.kill(os.getpid(), 9)"],
    ],
    ids=["script", "module", "code", "exit", "signal"],
)
def test_forked_process_matches_new_interpreter(tmp_path, arguments):
    (tmp_path / "program.py").write_text(ECHO_PROGRAM)
    options = {"cwd": tmp_path, "env": os.environ | {"GREETING": "hello"}, "input": b"line\n", "capture_output": True}
    expected = subprocess.run([sys.executable, *arguments], **options)
    actual = subprocess.run([get_forking_python(), *arguments], **options)
    assert (actual.returncode, actual.stdout, actual.stderr) == (expected.returncode, expected.stdout, expected.stderr)


@pytest.mark.skipif(sys.platform != "linux", reason="processes are forked only on Linux")
@pytest.mark.parametrize(("variables", "expected"), [({}, "True False"), ({"HF_HOME": "elsewhere"}, "False False")])
def test_libraries_are_preloaded_unless_hub_variables_change(variables, expected):
    command = [get_forking_python(), "-c", "import sys; print('trl' in sys.modules, 'pixelvl' in sys.modules)"]
    assert subprocess.check_output(command, env=os.environ | variables, text=True).strip() == expected
