"""What torch.compile makes of its settings."""

import importlib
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


def inductor_settings_of(compiler: Any) -> tuple[bool, bool]:
    """Whether it makes CUDA graphs, and whether it keeps eager code's random numbers."""
    if not isinstance(compiler, torch._TorchCompileInductorWrapper):
        return False, False
    given, config = compiler.config, importlib.import_module("torch._inductor.config")
    return (
        given.get("triton.cudagraphs", config.triton.cudagraphs),
        given.get("fallback_random", config.fallback_random),
    )


def compile_calls_of(module: torch.nn.Module, compile: Callable[[Any], Any]) -> None:
    """As nn.Module.compile does, which takes only the options of torch.compile."""
    module._compiled_call_impl = compile(module._call_impl)


def without_recompile_limit() -> Any:
    """Past the limit, a function would silently run in eager mode."""
    config: Any = torch.compiler.config
    return config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)
