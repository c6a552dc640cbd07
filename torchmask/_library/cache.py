"""What is made once for each install and torch, in the user's cache, by another Python process."""

import contextlib
import fcntl
import hashlib
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import torch


def folder_for(sources_digest: str) -> Path:
    """Among torch's extensions. Asking its builder where they are would slow every import."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    extensions = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions")
    # Machines of several kinds may share a home folder.
    build = (sources_digest, torch.version.git_version, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(build).encode()).hexdigest()[:16]
    return extensions.absolute() / "torchmask" / f"torch-{torch.__version__}-{digest}"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process. Under torch 2.11, the builder's own outlives a killed one."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def environment_of_a_child() -> dict[str, str]:
    """In which it finds the packages that this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
