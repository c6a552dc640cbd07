"""Questions about a graph that dynamo captured. Where the answer is unknown, it is the safe one."""

import operator
from collections.abc import Iterable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchmask import _private
from torchmask._library import has_kernels
from torchmask._private import example_of

_ASSERTS = (_private.SIZE_ASSERT, _private.assert_on_device)
_IN_PLACE_OPERATORS = {"setitem", "delitem"} | {
    name for name in dir(operator) if name.startswith("i") and hasattr(operator, name[1:])
}


def tensor_of(argument: Any) -> Any:
    """The traced value of a plain tensor on a device that torchmask serves, or else None."""
    value = example_of(argument)
    return value if _private.is_plain_example(value) and has_kernels(value) else None


def name_of(node: Any) -> str | None:
    """The name of the tensor method, or of the native function in `torch`, that a node calls."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return (
        name if node.op == "call_function" and getattr(torch, name, None) is node.target else None
    )


def arguments_of(node: Node, *names: str) -> list[Any] | None:
    """A call's arguments in the order of `names`, None where absent. None if it has others."""
    rest = names[len(node.args) :]
    if len(node.args) > len(names) or not set(node.kwargs) <= set(rest):
        return None
    return [*node.args, *(node.kwargs.get(name) for name in rest)]


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def broadcasts_to(shape: Any, target: Any) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        is_one(size) or statically_known_true(size == other) for size, other in pairs
    )


def is_writable(self: Tensor, *others: Tensor) -> bool:
    """Whether the elements of `self` are apart from each other and from `others`."""
    dims = list(zip(self.stride(), self.shape, strict=True))
    reach = 0
    while dims := [dim for dim in dims if not is_one(dim[1])]:
        # The next stride must step past everything that the smaller ones reach.
        for index, (stride, size) in enumerate(dims):
            if all(statically_known_true(stride <= other) for other, _ in dims):
                if not statically_known_true(stride > reach):
                    return False
                reach += stride * (size - 1)
                del dims[index]
                break
        else:
            return False
    return not any(_private.share_storage(self, other) for other in others)


def _only_reads(node: Node) -> bool:
    if (mutates := _private.mutates(node.target)) is not None:
        return not mutates
    name = getattr(node.target, "__name__", str(node.target))
    if getattr(operator, name, None) is node.target:
        return name not in _IN_PLACE_OPERATORS
    is_native = node.op == "call_method" or isinstance(node.target, BuiltinFunctionType)
    # Batch and instance norms update their statistics, and fake quantization its observer.
    writes = name.endswith("_") or "out" in node.kwargs or "_norm" in name or "quant" in name
    return is_native and not writes


def unchanged_between(first: Node, last: Node, watched: Iterable[Node]) -> bool:
    """Whether `last` sees the same tensors, grad mode and autocast mode that `first` did."""
    tensors = [example_of(each) for each in watched]

    def may_alias(value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return any(map(may_alias, value))
        if _private.is_plain_example(value):
            return any(_private.share_storage(value, each) for each in tensors)
        return isinstance(value, Tensor)

    node = first.next
    while node is not last:
        if node.op.startswith("call") and node.target not in _ASSERTS:
            is_effect = example_of(node) is None and node.target is not operator.setitem
            touches = any(may_alias(example_of(each)) for each in node.all_input_nodes)
            if is_effect or (touches and not _only_reads(node)):
                return False
        node = node.next
    return True
