"""Installs torchmask as users do, outside the checkout, and then changes torch under it.

The git URL gives only what is committed. Two versions of torch are installed in turn, which takes
minutes and several gigabytes.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.toolchain import ROOT, VERSIONS

NOTICE = "torchmask: building its shim"
NO_COMPILER = {"PATH": "/nowhere", "CXX": ""}


def require(holds: bool, what: str, output: str = "") -> None:
    if not holds:
        sys.exit(f"FAILED: {what}\n{output}")
    print(f"ok: {what}", flush=True)


class Venv:
    """It is never activated, and sees neither the checkout nor its tools."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "venv/bin/python"
        path = os.pathsep.join(each for each in os.get_exec_path() if str(ROOT) not in each)
        self.variables = os.environ | {"PATH": path, "PYTHONPATH": ""}
        self.variables["TORCH_EXTENSIONS_DIR"] = str(folder / "cache")
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, *arguments: str | Path) -> str:
        command = [self.python, *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=self.variables, text=True)

    def pip(self, *arguments: str | Path) -> None:
        print("+ pip", *arguments, flush=True)
        self.run("-m", "pip", "--quiet", *arguments)

    def torch_version(self) -> str:
        return self.run("-c", "from importlib.metadata import version; print(version('torch'))")

    def start_self_check(self, **variables: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.python, "-m", "torchmask"],
            cwd=self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )


def runs_without_a_compiler(venv: Venv, what: str) -> None:
    check = venv.start_self_check(**NO_COMPILER)
    output = check.communicate()[0]
    require(check.returncode == 0 and NOTICE not in output, f"{what} needs no compiler", output)


def installs_beside_torch(venv: Venv, requirement: str | Path) -> None:
    before = venv.torch_version()
    venv.pip("uninstall", "--yes", "torchmask")
    venv.pip("install", requirement)
    require(venv.torch_version() == before, f"torch {before.strip()} is still there")
    runs_without_a_compiler(venv, "it")


def survives_another_torch(venv: Venv) -> None:
    output = venv.start_self_check(**NO_COMPILER).communicate()[0]
    require("Install g++" in output, "with no compiler, the error says what to install", output)

    (package,) = venv.folder.glob("venv/lib/*/site-packages/torchmask")
    subprocess.run(["chmod", "-R", "a-w", package], check=True)
    files = {path: path.stat().st_mtime for path in package.rglob("*")}  # root may write regardless
    with venv.start_self_check() as killed:
        require(any(NOTICE in line for line in killed.stdout or ()), "an import starts a build")
        os.killpg(killed.pid, signal.SIGKILL)
    ranks = [venv.start_self_check() for _ in range(8)]
    output = "".join(rank.communicate()[0] for rank in ranks)
    require(not any(rank.returncode for rank in ranks), "after it is killed, 8 ranks run", output)
    require(output.count(NOTICE) == 1, "one of them builds", output)
    is_untouched = files == {path: path.stat().st_mtime for path in package.rglob("*")}
    require(is_untouched, "site-packages is untouched")
    subprocess.run(["chmod", "-R", "u+w", package], check=True)
    runs_without_a_compiler(venv, "the next import")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch", default=VERSIONS["OLDEST_TORCH"], help="the minor version to install beside"
    )
    parser.add_argument(
        "--then", default=VERSIONS["NEWEST_TORCH"], help="the one that then takes its place"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        dist = Path(name) / "dist"
        sdist = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o"]
        subprocess.run([*sdist, dist, ROOT], cwd=name, check=True, stdout=subprocess.DEVNULL)
        venv = Venv(Path(name))
        venv.pip("install", f"torch=={options.torch}.*")
        installs_beside_torch(venv, f"git+{ROOT.as_uri()}")
        venv.pip("wheel", "--no-deps", "--wheel-dir", dist, *dist.glob("*.tar.gz"))
        venv.pip("install", f"torch=={options.then}.*", "torchvision", "scikit-image", "matplotlib")
        survives_another_torch(venv)
        # It was built for the first torch, and finds the shim that is now in the cache.
        installs_beside_torch(venv, next(dist.glob("*.whl")))
        print(venv.run(shutil.copy(ROOT / "examples/demo.py", name)))
    print("The git URL and the wheel both install, and survive a change of torch.")


if __name__ == "__main__":
    main()
