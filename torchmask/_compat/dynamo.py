"""Dynamo's backends and settings, and the values in its graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.imports import when_imported

SIZE_ASSERT = torch.ops.aten._assert_scalar.default


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises RuntimeError on the CPU, and is a device-side assert on CUDA."""
    torch._assert_async(condition, message)


def name_backend(name: str, location: str) -> None:
    """Makes `name` known to torch.compile, exactly as an installed entry point would.

    `register_backend` would clash with that entry point, whose loading imports this package.
    """

    def add(registry: Any) -> None:
        from importlib.metadata import EntryPoint

        registry._BACKENDS.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))

    when_imported("torch._dynamo.backends.registry", add)


def resolve_backend(backend: Any, mode: str | None, options: Any) -> Callable[..., Any]:
    """What torch.compile would hand a graph to, given these arguments."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)
    return torch._TorchCompileWrapper(backend, mode, options, None)


def example_of(argument: Any) -> Any:
    """The fake tensor or symbolic number that dynamo traced for a node. A constant is itself."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def mutates(op: Any) -> bool | None:
    """Whether an operator overload writes to an argument. None for any other callable."""
    return op._schema.is_mutable if isinstance(op, torch._ops.OpOverload) else None


def forget_example(node: Node) -> None:
    node.meta["example_value"] = None
