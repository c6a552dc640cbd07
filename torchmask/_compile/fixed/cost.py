"""Whether padding is worth it. It does all the work that a full mask would, even for an empty one.

The figures are rough nanoseconds on one CPU core. They are held against what stock PyTorch spends
on the selections themselves when nearly nothing is kept, which is its best case. Sizes stay
symbolic, so the graph is guarded on the comparison, and weighed again where the answer changes.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchmask._compat import joint, symbols
from torchmask._compile.fixed import prices
from torchmask._compile.graph import is_foreign

_GATHERS = ("index", "_unsafe_index", "index_select", "gather", "embedding")
_TWO_VECTORS = (torch.float64, torch.complex64, torch.complex128)
_SHORT_ROW = 8
_ON_SHORT_ROWS = 5  # times as much, since they do not fill a vector

_GRAPH_BREAK = 25_000.0
_FOR_EACH_MASK_ELEMENT = 0.8
_FOR_EACH_WRITTEN_ELEMENT = 0.25  # of a scatter's result, which stock PyTorch writes in full too
_GPU_SPEEDUP = 100
_GPU_STALL = 200_000.0

Cost = tuple[Any, float]  # a number of elements, which may be symbolic, and the time for each


def _tensors(*nodes: Node) -> list[Tensor]:
    values = joint.leaves([node.meta.get("val") for node in nodes])
    return [each for each in values if isinstance(each, Tensor) and not symbols.counts_in(each)]


def _numel(*nodes: Node) -> Any:
    """Of the largest tensor among their results."""
    sizes: Any = {symbols.expression(each.numel()): each.numel() for each in _tensors(*nodes)}
    return functools.reduce(torch.sym_max, sizes.values()) if sizes else 0


def _total(costs: Iterable[Cost]) -> Any:
    """In whole picoseconds, since a guard takes integers best."""
    times, sizes = Counter[Any](), {}
    for elements, each in costs:
        sizes[symbols.expression(elements)] = elements
        times[symbols.expression(elements)] += round(each * 1000)
    return sum(sizes[key] * time for key, time in times.items())


def _is_stored_bool(node: Node, value: Tensor) -> bool:
    """As the ties of an extreme are, which backward first counts and then uses."""
    is_comparison = node.target in (torch.ops.aten.eq.Tensor, torch.ops.aten.logical_or.default)
    return is_comparison and value.is_cpu and joint.is_backward(node) and len(node.users) > 1


def _work(node: Node, is_short: Callable[[Any], bool]) -> Cost:
    op: Any = node.target
    if not hasattr(op, "tags") or op.is_view:
        return 0, 0
    name, value = op.__name__.split(".")[0], node.meta.get("val")
    operands = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), Tensor)]
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return _numel(node) * operands[-1].meta["val"].shape[-2], prices.FOR_EACH_PRODUCT
    if name.startswith("convolution"):
        weight = operands[2 if "backward" in name else 1].meta["val"]
        products = weight.numel() // torch.sym_min(*weight.shape[:2])
        return _numel(node, operands[0]) * products, prices.FOR_EACH_PRODUCT
    if name == "pow" and node.args[1] in (2, 3, 0.5, 1):
        name = "mul"
    elif name == "div" and "rounding_mode" in node.kwargs:
        name = "floor_divide"
    reads_what_it_needs = name in _GATHERS or torch.Tag.pointwise in op.tags
    elements = _numel(node) if reads_what_it_needs else _numel(node, *operands)
    each = prices.UNKNOWN if is_foreign(op) else prices.price_of(name)
    if isinstance(value, Tensor) and _is_stored_bool(node, value):
        return elements, prices.STORED_BOOL
    if any(x.dtype in _TWO_VECTORS for x in _tensors(node)):
        each *= 2
    if isinstance(value, Tensor) and value.is_cpu and value.dim() > 1:
        width = value.shape[-1]
        each *= _ON_SHORT_ROWS if symbols.expression(width) != 1 and is_short(width) else 1
    return elements, each


def _spared(node: Node, on_gpu: bool) -> Iterable[Cost]:
    """What stock PyTorch spends on a node of the original graph, whatever the mask."""
    operands = node.all_input_nodes
    masks = [each for each in operands if getattr(each.meta.get("val"), "dtype", 0) == torch.bool]
    name = getattr(node.target, "__name__", "").split(".")[0]
    if name == "nonzero" or (masks and name in ("index", "index_put", "masked_select")):
        if on_gpu:
            yield 1, _GPU_STALL * _GPU_SPEEDUP
            return
        yield _numel(*(masks or operands)), _FOR_EACH_MASK_ELEMENT
        yield 1, _GRAPH_BREAK / (4 if joint.is_backward(node) else 1)
    if name in ("index_put", "masked_scatter"):
        yield _numel(node), _FOR_EACH_WRITTEN_ELEMENT


def is_worth_it(original: list[Node], padded: list[Node]) -> bool:
    on_gpu = any(each.is_cuda for each in _tensors(*padded))
    budget = _total([(1, _GRAPH_BREAK), *(x for node in original for x in _spared(node, on_gpu))])
    costs = [_work(x, lambda width: not statically_known_true(width >= _SHORT_ROW)) for x in padded]
    if on_gpu:  # there, fused work costs no more than reading the source of the selection
        reading = _total([(_numel(*(x for node in original for x in node.all_input_nodes)), 2)])
        costs = [x for x in costs if not symbols.holds_from_now_on(_total([x]) <= reading)]
    elif symbols.hint(_total(costs)) > symbols.hint(budget):
        # Only now does it matter whether a symbolic width is short, which takes a guard.
        costs = [
            _work(x, lambda width: symbols.holds_from_now_on(width < _SHORT_ROW)) for x in padded
        ]
    return symbols.holds_from_now_on(_total(costs) <= budget)
