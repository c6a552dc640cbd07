"""Whether padding is worth it. It does all the work that a full mask would, even for an empty one.

The figures are rough nanoseconds on one CPU core. They are held against what stock PyTorch spends
on the selections themselves when nearly nothing is kept, which is its best case. Sizes stay
symbolic, so the graph is guarded on the comparison, and weighed again where the answer changes.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.graphs import joint, symbols
from torchmask._compat.graphs.shapes import statically_known_true
from torchmask._compat.runtime.dispatch import is_pointwise
from torchmask._compile.operators.prices import FREE, Spared, Work, largest_size, tensors_of
from torchmask._compile.operators.table import facts_of

_TWO_VECTORS = (torch.float64, torch.complex64, torch.complex128)
_SHORT_ROW = 8
_ON_SHORT_ROWS = 5  # times as much, since they do not fill a vector

_STORED_BOOL = 8.0  # inductor stores and loads each with a branch
_GRAPH_BREAK = 25_000.0
_FOR_EACH_MASK_ELEMENT = 0.8
_FOR_EACH_WRITTEN_ELEMENT = 0.25  # of a scatter's result, which stock PyTorch writes in full too
_GPU_SPEEDUP = 100
_GPU_STALL = 200_000.0

Cost = tuple[Any, float]  # a number of elements, which may be symbolic, and the time for each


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
    if not hasattr(node.target, "tags"):
        return 0, 0
    price, value = facts_of(node.target).price, node.meta.get("val")
    if price == FREE:
        return 0, 0
    read = [] if is_pointwise(node.target) else joint.tensor_operands(node)
    work = price(node) if callable(price) else Work(largest_size(node, *read), price)
    elements, each, is_generated = work
    if not is_generated:
        return elements, each
    if isinstance(value, Tensor) and _is_stored_bool(node, value):
        return elements, _STORED_BOOL
    if any(x.dtype in _TWO_VECTORS for x in tensors_of(node)):
        each *= 2
    if isinstance(value, Tensor) and value.is_cpu and value.dim() > 1:
        width = value.shape[-1]
        each *= _ON_SHORT_ROWS if symbols.expression(width) != 1 and is_short(width) else 1
    return elements, each


def _spared(node: Node, on_gpu: bool) -> Iterable[Cost]:
    """What stock PyTorch spends on a node of the original graph, whatever the mask."""
    facts, operands = facts_of(node.target), node.all_input_nodes
    masks = [each for each in operands if getattr(each.meta.get("val"), "dtype", 0) == torch.bool]
    if Spared.SEARCHES in facts.spares and facts.needs_the_host(node):
        if on_gpu:
            yield 1, _GPU_STALL * _GPU_SPEEDUP
            return
        yield largest_size(*(masks or operands)), _FOR_EACH_MASK_ELEMENT
        yield 1, _GRAPH_BREAK / (4 if joint.is_backward(node) else 1)
    if Spared.WRITES_ALL in facts.spares:
        yield largest_size(node), _FOR_EACH_WRITTEN_ELEMENT


def is_worth_it(original: list[Node], padded: list[Node]) -> bool:
    on_gpu = any(each.is_cuda for each in tensors_of(*padded))
    budget = _total([(1, _GRAPH_BREAK), *(x for node in original for x in _spared(node, on_gpu))])
    costs = [_work(x, lambda width: not statically_known_true(width >= _SHORT_ROW)) for x in padded]
    if on_gpu:  # there, fused work costs no more than reading the source of the selection
        reading = _total(
            [(largest_size(*(x for node in original for x in node.all_input_nodes)), 2)]
        )
        costs = [x for x in costs if not symbols.guard_on(_total([x]) <= reading)]
    elif symbols.hint(_total(costs)) > symbols.hint(budget):
        # Only now does it matter whether a symbolic width is short, which takes a guard.
        costs = [_work(x, lambda width: symbols.guard_on(width < _SHORT_ROW)) for x in padded]
    return symbols.guard_on(_total(costs) <= budget)
