"""Loads the core, and a shim that suits the installed torch."""

import contextlib
import ctypes
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch.torch_version import TorchVersion

from torchmask._versions import OLDEST_TORCH

PACKAGE = Path(__file__).resolve().parent.parent
_CORE, _SHIM = PACKAGE / "_core.abi3.so", PACKAGE / "_C.abi3.so"
_SHIM_SOURCES, _RECORD = PACKAGE / "_shim_sources.zip", PACKAGE / "_build_info.json"


def abi_of(version: str) -> str:
    """The releases of a minor version share an ABI. A nightly or a local build has its own."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.+)?", version)
    return release[1] if release else version


def load() -> tuple[dict[str, Any], Path]:
    """Returns what the build recorded, and the shim in use."""
    if TorchVersion(".".join(torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        raise ImportError(
            f"torchmask needs torch {OLDEST_TORCH} or later, but found {torch.__version__}"
        )
    if not all(path.exists() for path in (_CORE, _SHIM, _RECORD)):
        raise ImportError(
            f"torchmask in {PACKAGE} has not been built. If that is a source tree, run "
            "`make build` in it, or leave it so that Python finds the installed package."
        )
    record = json.loads(_RECORD.read_text())
    ctypes.CDLL(str(_CORE))  # a shim, wherever it lies, then finds it by name
    if abi_of(record["torch"]) == abi_of(torch.__version__):
        with contextlib.suppress(OSError):  # a torch of that version may lack a symbol all the same
            torch.ops.load_library(str(_SHIM))
            return record, _SHIM

    from torchmask._library import rebuilding

    shim = rebuilding.cached_shim(_SHIM_SOURCES, _CORE, record["sources"])
    torch.ops.load_library(str(shim))
    return record, shim
