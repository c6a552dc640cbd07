"""Builds the shim for another torch than the one at installation, once, into the user's cache."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from torchmask._library import cache
from torchmask._versions import why_the_shim_failed


def cached_shim(sources: Path, core: Path, sources_digest: str) -> Path:
    """A shim appears under its name only when it is whole, so finding one needs no lock."""
    shim = cache.folder_for(sources_digest) / "_C.so"
    if not shim.exists():
        _require_compiler()
        try:
            with cache.locked(shim.parent):
                if not shim.exists():  # unless another process built it while this one waited
                    _build(shim, sources, core)
        except (OSError, RuntimeError) as error:
            raise ImportError(
                f"torchmask could not build its shim for torch {torch.__version__} in "
                f"{shim.parent} (TORCH_EXTENSIONS_DIR chooses another folder): {error}"
            ) from error
    return shim


def _require_compiler() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        raise ImportError(
            f"torchmask must build its C++ shim once for torch {torch.__version__}, but there is "
            f"no C++ compiler called `{compiler}`. Install g++ (`apt install g++` or "
            "`dnf install gcc-c++`), or name one in CXX."
        )


def _build(shim: Path, sources: Path, core: Path) -> None:
    print(
        f"torchmask: building its shim for torch {torch.__version__}, once, in {shim.parent}",
        file=sys.stderr,
        flush=True,
    )
    for interrupted in shim.parent.glob("build-*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    # A new folder each time, since the compiler of a killed build may still be writing to its own.
    workplace = tempfile.TemporaryDirectory("", "build-", shim.parent, ignore_cleanup_errors=True)
    with workplace as name:
        folder = Path(name)
        shutil.unpack_archive(sources, folder)
        (folder / core.name).symlink_to(core)  # the builder does not quote a path
        built = _run_builder(folder, core.name)
        with built.open("rb") as stream:
            os.fsync(stream.fileno())
        built.rename(shim)


def _run_builder(folder: Path, core_name: str) -> Path:
    script, name = Path(__file__).with_name("build_shim.py"), "torchmask_shim"
    done = subprocess.run(
        [sys.executable, script, name, core_name],
        cwd=folder,
        env=cache.environment_of_a_child(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        raise RuntimeError(why_the_shim_failed(done.stderr, torch.__version__))
    return folder / f"{name}.so"
