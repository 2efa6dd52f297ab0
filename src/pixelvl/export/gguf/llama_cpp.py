"""Finds and runs llama.cpp's converter and quantizer."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pixelvl_core.errors import InputError

DIRECTORY_VARIABLE = "LLAMA_CPP_DIR"
_CONVERTER_NAME = "convert_hf_to_gguf.py"
# Paths in Debian's llama.cpp-tools and python3-gguf, relative to the root that they are installed or unpacked in.
_DEBIAN_ROOT = Path("/")
_DEBIAN_CONVERTER = f"usr/share/doc/llama.cpp-tools/scripts/{_CONVERTER_NAME}"
_DEBIAN_PACKAGES = ("usr/share/llama.cpp/llama.cpp-tools/conversion", "usr/lib/python3/dist-packages/gguf")
_INSTALL_ADVICE = (
    "Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp` and pass `--llama-cpp llama.cpp`, "
    "or on Debian unstable run `apt install llama.cpp-tools python3-gguf`."
)


@dataclass(frozen=True)
class Converter:
    """llama.cpp's `convert_hf_to_gguf.py`, which runs in this Python environment.

    Attributes:
        script: The path of the script.
        packages: The directories of Python packages that the script imports but does not find itself.
    """

    script: Path
    packages: tuple[Path, ...] = ()

    def list_vision_architectures(self) -> set[str]:
        """Return the class names whose vision tower this version of the converter can write."""
        listing = self._run("--print-supported-models").partition("MMPROJ models:")[2]
        return {line.rpartition("- ")[2].strip() for line in listing.splitlines() if "- " in line}

    def convert(self, checkpoint: Path, output_file: Path, quantization: str, name: str, is_projector: bool) -> None:
        """Write the language model of `checkpoint`, or its vision tower and projector, as the GGUF model `name`."""
        options = [f"--outfile={output_file}", f"--outtype={quantization}", f"--model-name={name}"]
        if is_projector:
            options.append("--mmproj")
        self._run(os.fspath(checkpoint), *options)

    def _run(self, *arguments: str) -> str:
        # Debian's whole dist-packages directory on the path would shadow this environment's numpy and torch.
        with tempfile.TemporaryDirectory() as import_directory:
            for package in self.packages:
                Path(import_directory, package.name).symlink_to(package)
            python_path = os.pathsep.join(filter(None, [import_directory, os.environ.get("PYTHONPATH")]))
            command = [sys.executable, os.fspath(self.script), *arguments]
            return _run_program(_CONVERTER_NAME, command, os.environ | {"PYTHONPATH": python_path})


def find_converter(directory: str | os.PathLike[str] | None = None) -> Converter:
    """Find llama.cpp's converter.

    Args:
        directory: A checkout of llama.cpp, or a directory with Debian's packages unpacked in it. The default is
            `LLAMA_CPP_DIR`. Without either, `PATH` and the installed Debian packages are searched.

    Returns:
        The converter. If there is none, `InputError` gives the install commands.
    """
    if root := _resolve_directory(directory):
        if converter := _find_converter_in(root):
            return converter
        raise InputError(f"The llama.cpp directory {str(root)!r} has no {_CONVERTER_NAME}. {_INSTALL_ADVICE}")
    if script := shutil.which(_CONVERTER_NAME):
        return Converter(Path(script).resolve())
    if converter := _find_converter_in(_DEBIAN_ROOT):
        return converter
    raise InputError(f"--format gguf needs llama.cpp's {_CONVERTER_NAME}. {_INSTALL_ADVICE}")


def find_quantizer(quantization: str, directory: str | os.PathLike[str] | None = None) -> str:
    """Return the path of `llama-quantize`, from the build in the llama.cpp `directory` or else from `PATH`."""
    root = _resolve_directory(directory)
    built_program = root and shutil.which("llama-quantize", path=root / "build" / "bin")
    if program := built_program or shutil.which("llama-quantize"):
        return program
    raise InputError(
        f"--quantization {quantization} needs llama-quantize on PATH. "
        "Run `conda install -c conda-forge llama.cpp`, or pass --quantization q8_0."
    )


def quantize_model(quantizer: str, input_file: Path, output_file: Path, quantization: str) -> None:
    """Write the GGUF model `input_file` to `output_file` with weights of the type `quantization`."""
    command = [quantizer, os.fspath(input_file), os.fspath(output_file), quantization.upper()]
    _run_program("llama-quantize", command)


def _resolve_directory(directory: str | os.PathLike[str] | None) -> Path | None:
    directory = directory or os.environ.get(DIRECTORY_VARIABLE)
    return Path(directory).expanduser().resolve() if directory else None


def _find_converter_in(root: Path) -> Converter | None:
    if (root / _CONVERTER_NAME).is_file():
        return Converter(root / _CONVERTER_NAME)
    if (root / _DEBIAN_CONVERTER).is_file():
        return Converter(root / _DEBIAN_CONVERTER, tuple(root / package for package in _DEBIAN_PACKAGES))
    return None


def _run_program(name: str, command: list[str], environment: dict[str, str] | None = None) -> str:
    """Return the program's output. If it fails, raise `InputError` with the last line, which states the cause."""
    process = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if process.returncode:
        last_line = process.stdout.strip().rpartition("\n")[2] or "no output"
        raise InputError(f"llama.cpp's {name} failed with exit status {process.returncode}: {last_line}")
    return process.stdout
