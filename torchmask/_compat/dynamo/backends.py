"""What torch.compile makes of its settings."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def resolve_backend(backend: Any, **settings: Any) -> Callable[..., Any]:
    """What torch.compile would hand a graph to, given the `settings` that it hands a backend."""
    settings = {"mode": None, "options": None, "dynamic": None} | settings
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(**settings)
    return torch._TorchCompileWrapper(backend, **settings)


def without_recompile_limit() -> Any:
    """Past the limit, a function would silently run in eager mode."""
    config: Any = torch.compiler.config
    return config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)
