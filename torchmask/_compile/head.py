"""Finds a linear layer whose logits feed only a cross entropy, and has it skip the ignored rows."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from torchmask._compat import symbols
from torchmask._compile.graph import (
    arguments_of,
    name_of,
    rows_within,
    side_of,
    tensor_of,
    unchanged_between,
)
from torchmask._ops.head import head_loss

_RESHAPES = ("view", "reshape", "flatten")
_KEEPING_SHAPE = ("contiguous", "float", "to")
_OPTIONS = ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
# Below these, the loss is too cheap to gain: classes, and multiplications in the product.
_LEAST_CLASSES, _LEAST_WORK = 256, 1 << 24


def skip_ignored_rows(
    tensors: list[Any],
    slices: list[Any],
    target: Tensor,
    dtypes: tuple[torch.dtype, torch.dtype],
    capacity: Any,
    *options: Any,
) -> Tensor:
    """What the pattern becomes. `dtypes` are those of the logits and of the loss."""
    hidden, *parameters = tensors
    for index in slices:
        hidden = hidden[index]
    hidden = hidden.reshape(*target.shape, hidden.shape[-1])
    tensors = [each if each is None else each.to(dtypes[0]) for each in (hidden, *parameters)]
    capacity = None if capacity is None else rows_within(capacity, target.numel())
    reduction, ignore_index, smoothing = options
    return head_loss(tensors, target, reduction, ignore_index, smoothing, capacity, True).to(
        dtypes[1]
    )


def _reads_shape(node: Node) -> bool:
    return name_of(node) == "size" or (node.target is getattr and node.args[1:] == ("shape",))


def _puts_classes_second(node: Node) -> bool:
    """As `logits.transpose(1, 2)` does for [B, T, classes]."""
    dims: Any = node.args[1:]
    dims = dims[0] if len(dims) == 1 and isinstance(dims[0], (list, tuple)) else dims
    if node.kwargs or not all(isinstance(each, int) for each in dims):
        return False
    order = [each % 3 for each in dims]
    swaps = name_of(node) in ("transpose", "swapaxes", "movedim") and sorted(order) == [1, 2]
    return swaps or (name_of(node) == "permute" and order == [0, 2, 1])


def _leaves_classes_whole(index: Any, ndim: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(each is ... or isinstance(each, slice) or type(each) is int for each in parts):
        return False
    reaches_last = len(parts) >= ndim or any(each is ... for each in parts)
    return not reaches_last or parts[-1:] in ((slice(None),), (...,))


def _path_to_linear(logits: Any) -> tuple[list[Node], list[Any]] | None:
    """The nodes from `logits` back to the layer, and the slices among them in running order."""
    path, slices = [logits], list[Any]()
    if tensor_of(logits).dim() != 2:
        if tensor_of(logits).dim() != 3 or not _puts_classes_second(logits):
            return None
        path.append(logits.args[0])
    while (node := path[-1]).target is not functional.linear:
        source: Any = node.args[0] if node.args else None
        before, after = tensor_of(source), tensor_of(node)
        if before is None or after is None or not before.dim() or before.device != after.device:
            return None
        if not statically_known_true(before.shape[-1] == after.shape[-1]):
            return None
        if node.target is operator.getitem and _leaves_classes_whole(node.args[1], before.dim()):
            slices.insert(0, node.args[1])
        elif name_of(node) in _KEEPING_SHAPE:
            if after.dtype not in (before.dtype, torch.promote_types(before.dtype, torch.float32)):
                return None
        elif name_of(node) not in _RESHAPES or slices or after.dtype != before.dtype:
            return None
        path.append(source)
    return path, slices


def _is_wanted(weight: Tensor, labels: Tensor, capacity: int | float | None) -> bool:
    """A capacity is meant for a vocabulary, and not for a small classifier in the same code."""
    if not (labels.is_cpu or capacity is not None):
        return False
    work = weight.numel() * labels.numel()
    return symbols.holds_from_now_on(weight.shape[0] >= _LEAST_CLASSES) and (
        capacity is not None or symbols.holds_from_now_on(work >= _LEAST_WORK)
    )


def _rewrite(node: Node, capacity: int | float | None) -> bool:
    given = arguments_of(node, "input", "target", *_OPTIONS)
    if given is None or any(tensor_of(each) is None for each in (node, *given[:2])):
        return False
    logits, target, weights, old_mean, ignore_index, old_reduce, reduction, smoothing = given
    options = reduction or "mean", -100 if ignore_index is None else ignore_index, smoothing or 0
    if (weights, old_mean, old_reduce) != (None,) * 3 or any(isinstance(x, Node) for x in options):
        return False
    found = _path_to_linear(logits)
    if found is None or tensor_of(target).dtype != torch.int64:
        return False
    path, slices = found
    for each, reader in zip(path, [node, *path], strict=False):
        if any(user is not reader and not _reads_shape(user) for user in each.users):
            return False
    tensors = arguments_of(path[-1], "input", "weight", "bias") or [path[-1].args]
    operands = [each for each in tensors if each is not None]
    values = [tensor_of(each) for each in (*operands, path[-1], target)]
    if any(each is None for each in values) or symbols.counts_in(values):
        return False
    if [each.dim() for each in values[1:-2]] not in ([2], [2, 1]):
        return False
    weight, product, labels = values[1], *values[-2:]
    if tensors[2] is not None and not statically_known_true(len(values[2]) == len(weight)):
        return False
    if not unchanged_between(path[-1], node, operands) or not _is_wanted(weight, labels, capacity):
        return False
    dtypes = product.dtype, tensor_of(node).dtype
    node.target, node.kwargs = skip_ignored_rows, {}
    node.args = (tensors, slices, target, dtypes, capacity, *options)
    return True


def rewrite_heads(module: GraphModule, capacity: int | float | None) -> list[tuple[Node, str]]:
    """Returns what it changed. The logits stay behind unread, and the next stage drops them."""
    losses = module.graph.find_nodes(op="call_function", target=functional.cross_entropy)
    reason = "the layer before this loss skips the ignored rows"
    return [(node, reason) for node in losses if not side_of(node) and _rewrite(node, capacity)]
