"""Builds the shim for another torch than the one at installation, once, into the user's cache."""

import contextlib
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch


def cached_shim(sources: Path, core: Path, sources_digest: str) -> Path:
    """A shim appears under its name only when it is whole, so finding one needs no lock."""
    shim = _folder_for(sources_digest) / "_C.so"
    if not shim.exists():
        _require_compiler()
        try:
            with _locked(shim.parent):
                if not shim.exists():  # unless another process built it while this one waited
                    _build(shim, sources, core)
        except (OSError, RuntimeError) as error:
            raise ImportError(
                f"torchmask could not build its shim for torch {torch.__version__} in "
                f"{shim.parent} (TORCH_EXTENSIONS_DIR chooses another folder): {error}"
            ) from error
    return shim


def _folder_for(sources_digest: str) -> Path:
    """Among torch's extensions. Asking its builder where they are would slow every import."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    extensions = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions")
    # Machines of several kinds may share a home folder.
    build = (sources_digest, torch.version.git_version, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(build).encode()).hexdigest()[:16]
    return extensions.absolute() / "torchmask" / f"torch-{torch.__version__}-{digest}"


def _require_compiler() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        raise ImportError(
            f"torchmask must build its C++ shim once for torch {torch.__version__}, but there is "
            f"no C++ compiler called `{compiler}`. Install g++ (`apt install g++` or "
            "`dnf install gcc-c++`), or name one in CXX."
        )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process. Under torch 2.11, the builder's own outlives a killed one."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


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
    same_packages = os.pathsep.join(map(os.path.abspath, sys.path))
    done = subprocess.run(
        [sys.executable, script, name, core_name],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": same_packages},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        raise RuntimeError(f"the builder failed.\n{done.stderr}")
    return folder / f"{name}.so"
