"""Keeps large bool tensors out of inductor's CPU code, which loads and stores each with a branch.

A mask travels as float16, as in fusion.py, and backward computes bools again and saves none.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from torchmask._compat import aot, symbols
from torchmask._compile.fixed.context import Context
from torchmask._compile.fusion import as_bools, as_halves
from torchmask._library import ops

WORTH_CONVERTING = 2048  # elements


def _is_large_mask(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype == torch.bool
        and value.is_cpu
        and not symbols.counts_in(value)
        and not statically_known_true(value.numel() < WORTH_CONVERTING)
    )


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_fused(node: Node) -> bool:
    return _is_pointwise(node) or getattr(node.target, "is_view", False)


def _without_loads(cx: Context, node: Node) -> Any:
    """The value of `node`, computed again with each mask from memory converted by our kernel."""

    def make() -> Any:
        if not _is_large_mask(node.meta.get("val")):
            return cx.adopt(node)
        if not _is_fused(node):
            return as_bools(as_halves(cx.adopt(node), ops.where.default))
        args, options = map_arg((node.args, node.kwargs), lambda x: _without_loads(cx, x))
        return node.target(*args, **options)  # type: ignore[operator]

    return cx.once(("without loads", node), make)


def cheap_to_use(cx: Context, mask: Tensor) -> Tensor:
    if not (cx.options.generates_code and _is_large_mask(mask)):
        return mask
    halves = as_halves(_without_loads(cx, cx.node_of(mask)), torch.where)
    cx.keep_for_backward(halves)
    return as_bools(halves)


def recompute_in_backward(added: Iterable[Node]) -> None:
    own = set(added)
    for node in own:
        is_bool = _is_large_mask(node.meta.get("val"))
        if is_bool and _is_fused(node) and own.issuperset(node.all_input_nodes):
            aot.forbid_saving(node)
