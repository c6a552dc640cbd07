"""Dynamo's backends and settings, and the values in its graphs."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.faults import FallbackWarning

SIZE_ASSERT = torch.ops.aten._assert_scalar.default
_LONGEST_ON_CUDA = 254  # bytes; ATen's kernel refuses a longer message, even if the check holds


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises RuntimeError on the CPU, and is a device-side assert on CUDA."""
    if not condition.is_cpu:
        message = message.encode()[:_LONGEST_ON_CUDA].decode(errors="ignore")
    torch._assert_async(condition, message)


def resolve_backend(backend: Any, **settings: Any) -> Callable[..., Any]:
    """What torch.compile would hand a graph to, given the `settings` that it hands a backend."""
    settings = {"mode": None, "options": None, "dynamic": None} | settings
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(**settings)
    return torch._TorchCompileWrapper(backend, **settings)


def example_of(argument: Any) -> Any:
    """The fake tensor or symbolic number that dynamo traced for a node. A constant is itself."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def set_example(node: Node, example: Any) -> None:
    node.meta["example_value"] = example


def is_known_to_hold(condition: Any) -> bool:
    """For an argument of a node of the joint graph."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(
        condition.meta["val"] if isinstance(condition, Node) else condition
    )


def mutates(op: Any) -> bool | None:
    """Whether an operator overload writes to an argument. None for any other callable."""
    return op._schema.is_mutable if isinstance(op, torch._ops.OpOverload) else None


def named_arguments(op: Any, args: Any, options: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | options


def namespace_of(op: Any) -> str | None:
    """Of an operator or one of its overloads. None for any other callable."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return op._qualified_op_name.partition("::")[0]
    return op.namespace if isinstance(op, torch._ops.OpOverload) else None


def was_written(example: Tensor) -> bool:
    """Whether the traced code wrote to a fake tensor, which starts at version 0."""
    return not example.is_inference() and example._version > 0


def without_recompile_limit() -> Any:
    """Past the limit, a function would silently run in eager mode."""
    config: Any = torch.compiler.config
    return config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def is_compiler_crash(error: BaseException) -> bool:
    """As opposed to an error of the program, which tracing may meet first."""
    errors = torch._dynamo.exc
    crashes = errors.ShortenTraceback, errors.InternalTorchDynamoError, FallbackWarning
    return isinstance(error, crashes)
