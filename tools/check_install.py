"""Installs torchmask as users do, into empty environments outside the checkout, and runs it.

One environment gets a wheel built from the sdist, and the other a git URL, so the second sees only
what is committed. Each installs its own torch, which takes minutes and several gigabytes.
"""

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


def install_and_run(folder: Path, requirement: str) -> None:
    python = folder / "venv/bin/python"
    run(folder, sys.executable, "-m", "venv", "venv")
    run(folder, python, "-m", "pip", "install", "--quiet", requirement)
    run(folder, python, "-m", "torchmask")
    demo_needs = ["torchvision", "scikit-image", "matplotlib"]
    run(folder, python, "-m", "pip", "install", "--quiet", *demo_needs)
    run(folder, python, shutil.copy(ROOT / "examples/demo.py", folder))
    shutil.rmtree(folder / "venv")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # With no option, `build` makes the sdist, and then the wheel from that sdist.
        run(folder, sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (wheel,) = (folder / "dist").glob("*.whl")
        install_and_run(folder, str(wheel))
        install_and_run(folder, f"git+{ROOT.as_uri()}")
    print("The wheel and the git URL both install and run.")


if __name__ == "__main__":
    main()
