"""Dynamo's backends and settings, and the values in its graphs."""

import operator
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.faults import FallbackWarning

SIZE_ASSERT = torch.ops.aten._assert_scalar.default
ASSERT = torch.ops.aten._assert_async.msg
CONVERT, UNCHECKED_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default
RESHAPES = torch.ops.aten.view, torch.ops.aten._reshape_alias
_LONGEST_ON_CUDA = 254  # bytes; ATen's kernel refuses a longer message, even if the check holds


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises RuntimeError on the CPU, and is a device-side assert on CUDA."""
    if not condition.is_cpu:
        message = message.encode()[:_LONGEST_ON_CUDA].decode(errors="ignore")
    torch._assert_async(condition, message)


def is_our_check(message: Any) -> bool:
    return str(message).startswith(("torchmask: ", "unpad: "))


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


def attribute_of(node: Node) -> Any:
    """What a `get_attr` node names. While a graph is traced, that is with dynamo."""
    if module := node.graph.owning_module:
        return operator.attrgetter(str(node.target))(module)
    output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    return output.nn_modules.get(str(node.target))


def backward_of(node: Node) -> Any:
    """If `node` calls an autograd.Function, the graph of its backward."""
    is_call = node.target is torch.ops.higher_order.autograd_function_apply
    return attribute_of(node.all_input_nodes[1]).graph if is_call else None


def name_of_input(node: Node) -> str:
    """As a user would write it, for a placeholder of dynamo's graph."""
    name = node._dynamo_source.name  # type: ignore[attr-defined]
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", name)
    return re.sub(r"^[LG]\['(.*?)'\]", r"\1", name)


def only_reads_or_unpacks(node: Node) -> bool:
    """For the nodes that dynamo adds without running them: sizes, and items of a result."""
    is_size = isinstance(example_of(node), (torch.SymInt, torch.SymFloat, torch.SymBool, int))
    return is_size or node.target in (operator.getitem, getattr)


def named_arguments(op: Any, args: Any, options: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | options


def namespace_of(op: Any) -> str | None:
    """Of an operator or one of its overloads. None for any other callable."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return op._qualified_op_name.partition("::")[0]
    return op.namespace if isinstance(op, torch._ops.OpOverload) else None


def without_recompile_limit() -> Any:
    """Past the limit, a function would silently run in eager mode."""
    config: Any = torch.compiler.config
    return config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def is_compiler_crash(error: BaseException) -> bool:
    """As opposed to an error of the program, which tracing may meet first."""
    errors = torch._dynamo.exc
    crashes = errors.ShortenTraceback, errors.InternalTorchDynamoError, FallbackWarning
    return isinstance(error, crashes)
