"""Keeps what stands in a skipped row out of results and gradients. It may have become NaN."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo import fx_nodes
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compile.ir import effects
from torchmask._compile.rewrite.head.rows import Cone

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack")


def inherit(made: Node, like: Node) -> None:
    made.meta = {key: each for key, each in like.meta.items() if key in _INHERITED}
    effects.declare_pure(made, like)


def _call_before(node: Node, example: Tensor, function: Any, *args: Any) -> Node:
    """With a traced value, so that a later head can follow it."""
    with node.graph.inserting_before(node):
        is_method = isinstance(function, str)
        made = (node.graph.call_method if is_method else node.graph.call_function)(function, args)
    inherit(made, like=node)
    fx_nodes.set_example(made, example)
    return made


def _blank(like: Tensor, shape: Any, dtype: torch.dtype, is_trained: bool = False) -> Tensor:
    return like.new_empty(shape, dtype=dtype).requires_grad_(is_trained)


def guard_product(product: Node, value: Node, mask: Node) -> None:
    """A product with 0 would keep a NaN."""
    like = example_of(value)
    if value in product.all_input_nodes and like.is_floating_point():
        bools = _blank(like, example_of(mask).shape, torch.bool)
        is_read = _call_before(product, bools, operator.ne, mask, 0)
        reals = _blank(like, like.shape, like.dtype, like.requires_grad)
        product.replace_input_with(
            value, _call_before(product, reals, torch.where, is_read, value, 0.0)
        )


def shape_of_rows(cone: Cone, node: Node) -> list[Any]:
    """That of a mask over a value's rows, which broadcasts to it."""
    lead = cone.rows[node].lead
    return [*lead, *[1] * (example_of(node).dim() - len(lead))]


def gate_row_gradients(
    node: Node, operands: list[Node], shape: Any, head: Node, index: int
) -> None:
    """Lets `operands` have a gradient only from the rows that result `index` of `head` marks."""
    like = example_of(node)
    is_read = _call_before(node, _blank(like, shape, torch.bool), operator.getitem, head, index)
    for operand in operands:
        gated, sizes, dtype = operand, example_of(operand).shape, example_of(operand).dtype
        if not sizes:  # with dimensions, it would take part in type promotion
            dtype = like.dtype
            gated = _call_before(node, _blank(like, sizes, dtype, True), "to", gated, dtype)
        detached = _call_before(node, _blank(like, sizes, dtype), "detach", gated)
        spread = _blank(like, torch.broadcast_shapes(shape, sizes), dtype, True)
        node.replace_input_with(
            operand, _call_before(node, spread, torch.where, is_read, gated, detached)
        )
