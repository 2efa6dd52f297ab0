"""A Python environment with transformers, torch, torchvision, Pillow and PEFT, and without this project."""

import os
import subprocess
import sysconfig
import venv
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement

REQUIRED_PACKAGES = ("transformers", "torch", "torchvision", "pillow", "peft")


def create_environment(directory):
    """Create a virtual environment, and return its interpreter. Packages are symlinked, so nothing is downloaded."""
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    pending, visited = [Requirement(name) for name in REQUIRED_PACKAGES], set()
    while pending:
        requirement = pending.pop()
        key = (requirement.name.lower(), *sorted(requirement.extras))
        if key in visited:
            continue
        visited.add(key)
        try:
            package = distribution(requirement.name)
        except PackageNotFoundError:
            continue
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(package.locate_file(name))
        marker_contexts = [{"extra": extra} for extra in ("", *requirement.extras)]
        for dependency in map(Requirement, package.requires or []):
            if not dependency.marker or any(map(dependency.marker.evaluate, marker_contexts)):
                pending.append(dependency)
    return directory / "bin" / "python"


def run_script(python, script, *args, cwd, **variables):
    """Run `script` with an empty Hub cache and without `PYTHONPATH`. Require success, and return standard output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HF_HOME": str(cwd / "hf-home"), **variables}
    command = [python, "-c", script, *map(str, args)]
    process = subprocess.run(command, capture_output=True, text=True, input="", cwd=cwd, env=environment, timeout=300)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout
