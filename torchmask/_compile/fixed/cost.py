"""Whether padding is worth it. It does all the work that a full mask would, even for an empty one.

The figures are rough nanoseconds on one CPU core. They are held against what stock PyTorch spends
on the selections themselves when nearly nothing is kept, which is its best case.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat import joint, symbols

_CHEAP = 0.03  # for each element of a fused operator
_FOR_EACH_ELEMENT = {
    **dict.fromkeys(
        ["div", "sqrt", "rsqrt", "reciprocal", "sum", "amax", "amin", "max", "min"], 0.15
    ),
    **dict.fromkeys(["exp", "log", "sigmoid", "log2", "exp2"], 0.5),
    **dict.fromkeys(["log1p", "expm1", "tanh", "sin", "cos", "erf", "pow", "atan", "log10"], 1.2),
    **dict.fromkeys(["index", "gather", "embedding", "cat", "argmax", "argmin", "cumsum"], 1.0),
    **dict.fromkeys(
        ["index_put", "scatter", "scatter_add", "scatter_reduce", "_mask_indices"], 3.0
    ),
    "sort": 80.0,
}
_ON_SHORT_ROWS = 5  # times as much, since they do not fill a vector
_FOR_EACH_PRODUCT = 0.05
_OPAQUE = 50.0  # for each element of an operator that nothing here knows

_GRAPH_BREAK = 25_000.0
_FOR_EACH_MASK_ELEMENT = 0.8
_FOR_EACH_WRITTEN_ELEMENT = 0.25  # of a scatter's result, which stock PyTorch writes in full too
_GPU_SPEEDUP = 100
_GPU_STALL = 200_000.0


def _numel(node: Any) -> int:
    tensors = (each for each in joint.leaves(node.meta.get("val")) if isinstance(each, Tensor))
    return max((math.prod(map(symbols.hint, each.shape)) for each in tensors), default=0)


def _has_short_rows(node: Node) -> bool:
    value = node.meta.get("val")
    is_matrix = isinstance(value, Tensor) and value.is_cpu and value.dim() > 1
    return is_matrix and 1 < symbols.hint(value.shape[-1]) < 8  # type: ignore[union-attr]


def _work(node: Node) -> float:
    op: Any = node.target
    if not hasattr(op, "tags") or op.is_view:
        return 0
    name = op.__name__.split(".")[0]
    operands = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), Tensor)]
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return _numel(node) * symbols.hint(operands[-1].meta["val"].shape[-2]) * _FOR_EACH_PRODUCT
    if name.startswith("convolution"):
        weight = operands[2 if "backward" in name else 1]
        images = max(_numel(node), _numel(operands[0]))
        return (
            images
            * _numel(weight)
            / symbols.hint(min(weight.meta["val"].shape[:2], key=symbols.hint))
            * _FOR_EACH_PRODUCT
        )
    if name == "pow" and node.args[1] in (2, 3, 0.5, 1):
        name = "mul"
    is_gather = name in ("index", "gather", "embedding")
    elements = _numel(node) if is_gather else max([_numel(node), *map(_numel, operands)])
    is_cheap = torch.Tag.pointwise in op.tags or op.namespace in ("aten", "prims", "torchmask")
    each = _FOR_EACH_ELEMENT.get(name, _CHEAP if is_cheap else _OPAQUE)
    return elements * each * (_ON_SHORT_ROWS if _has_short_rows(node) else 1)


def _spared(node: Node, on_gpu: bool) -> float:
    """What stock PyTorch spends on a node of the original graph, whatever the mask."""
    masks = [
        each
        for each in node.all_input_nodes
        if getattr(each.meta.get("val"), "dtype", None) == torch.bool
    ]
    name = getattr(node.target, "__name__", "").split(".")[0]
    selects = name == "nonzero" or (masks and name in ("index", "index_put", "masked_select"))
    if selects and on_gpu:
        return _GPU_STALL * _GPU_SPEEDUP
    spared = 0.0
    if selects:
        spared += max(map(_numel, masks or node.all_input_nodes)) * _FOR_EACH_MASK_ELEMENT
        spared += _GRAPH_BREAK / (4 if joint.is_backward(node) else 1)
    if name in ("index_put", "masked_scatter") and not symbols.counts_in(node.meta["val"]):
        spared += _numel(node) * _FOR_EACH_WRITTEN_ELEMENT
    return spared


def is_worth_it(original: Iterable[Node], padded: Iterable[Node], on_gpu: bool) -> bool:
    padded = list(padded)
    if on_gpu:  # there, fused work costs no more than reading the source of the selection
        largest = max(
            (
                _numel(each)
                for node in original
                for each in node.all_input_nodes
                if not symbols.counts_in(each.meta.get("val"))
            ),
            default=0,
        )
        padded = [node for node in padded if _work(node) > 2 * largest]
    return sum(map(_work, padded)) <= sum(_spared(node, on_gpu) for node in original) + _GRAPH_BREAK
