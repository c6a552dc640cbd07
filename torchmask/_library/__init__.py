"""The compiled operators, and what their build can do."""

import functools
import hashlib
import inspect
import os
import re
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch

from torchmask._library.loading import PACKAGE, load

BUILD_INFO, PATH = load()
ops: Any = torch.ops.torchmask


def _warn(message: str) -> None:
    """Raises a warning of the C++ shim at the first caller outside torch and torchmask."""
    inside = tuple(f"{folder}{os.sep}" for folder in (PACKAGE, Path(torch.__file__).parent))
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next((n for n, name in enumerate(frames, 1) if not name.startswith(inside)), 1)
    warnings.warn(message, UserWarning, stacklevel=level)


_callbacks = torch.library.Library("torchmask", "IMPL")
_callbacks.impl("_warn", _warn, "CPU")


def kernel_set() -> str:
    """The CPU kernels in use, such as "avx512", "avx2" or "portable". TORCHMASK_CPU forces one."""
    return ops._kernel_set()


def overloads(name: str) -> list[Any]:
    """Every overload of an operator, in the order of their names."""
    packet = getattr(ops, name)
    return [getattr(packet, overload) for overload in sorted(packet.overloads())]


def with_writers(name: str) -> list[tuple[Any, Any]]:
    """Each overload of an operator, with the internal one that does the same in place."""
    return list(zip(overloads(name), overloads(f"_{name}_"), strict=True))


@functools.cache
def _has_code_for(device: torch.device) -> bool:
    """Machine code serves later cards of its own generation, and PTX serves all later ones."""
    major, minor = torch.cuda.get_device_capability(device)
    for target in BUILD_INFO["cuda_architectures"]:
        kind, digits = re.findall(r"([a-z]+)_(\d+)", target)[0]
        built_for = divmod(int(digits), 10)
        if built_for <= (major, minor) and (kind == "compute" or built_for[0] == major):
            return True
    return False


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether this build can run on the device of `tensor`."""
    if not tensor.is_cuda or BUILD_INFO["cuda"] is None:
        return tensor.is_cpu
    # Fake CUDA tensors exist without a card.
    return not torch.cuda.is_initialized() or _has_code_for(tensor.device)


@functools.cache
def source_digest() -> str:
    """Changes with any of the native or Python sources."""
    digest = hashlib.sha256(BUILD_INFO["sources"].encode())
    for source in sorted(PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
