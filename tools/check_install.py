"""Installs torchmask as users do, into empty environments outside the checkout, and runs it.

One environment gets a wheel built from the sdist, and the other a git URL, so the second sees only
what is committed. Each installs its own torch, which takes minutes and several gigabytes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.toolchain import ROOT

# The checkout must not be importable, and its tools must not be found.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ENVIRONMENT["PATH"] = os.pathsep.join(
    folder for folder in os.environ["PATH"].split(os.pathsep) if not folder.startswith(str(ROOT))
)


def run(folder: Path, *command: str | Path) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True)


def new_environment(folder: Path, torch: str | None) -> Path:
    """With a `torch` requirement, ready to build against that version."""
    python = folder / "venv/bin/python"
    run(folder, sys.executable, "-m", "venv", "--clear", "venv")
    if torch:
        run(
            folder,
            python,
            "-m",
            "pip",
            "install",
            "--quiet",
            torch,
            "setuptools>=70.1,<82",
            "ninja",
        )
    return python


def install_and_run(folder: Path, python: Path, requirement: str, torch: str | None) -> None:
    install: list[str | Path] = [
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        *([torch] if torch else []),
    ]
    run(folder, *install, *(["--no-build-isolation"] if torch else []), requirement)
    run(folder, python, "-m", "torchmask")
    run(folder, *install, "torchvision", "scikit-image", "matplotlib")
    run(folder, python, shutil.copy(ROOT / "examples/demo.py", folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", help="a version such as 2.11; by default, the newest")
    version = parser.parse_args().torch
    torch = version and f"torch=={version}.*"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(folder, sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", "dist", ROOT)
        (sdist,) = (folder / "dist").glob("*.tar.gz")
        python = new_environment(folder, torch)
        isolation = ["--no-build-isolation"] if torch else []
        run(
            folder, python, "-m", "pip", "wheel", "-q", "--no-deps", *isolation, "-w", "dist", sdist
        )
        (wheel,) = (folder / "dist").glob("*.whl")
        install_and_run(folder, python, str(wheel), torch)
        install_and_run(folder, new_environment(folder, torch), f"git+{ROOT.as_uri()}", torch)
    print("The wheel and the git URL both install and run.")


if __name__ == "__main__":
    main()
