"""Keeps what stands in a skipped row out of results and gradients. It may have become NaN."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo import fx_nodes
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compile.rewrite.editing import call_before
from torchmask._compile.rewrite.head.rows import Cone


def traced_call_before(node: Node, example: Tensor, function: Any, *args: Any) -> Node:
    """With a traced value, so that a later head can follow it."""
    made = call_before(node, function, *args)
    fx_nodes.set_example(made, example)
    return made


def blank_like(like: Tensor, shape: Any, dtype: torch.dtype, is_trained: bool = False) -> Tensor:
    return like.new_empty(shape, dtype=dtype).requires_grad_(is_trained)


def guard_product(product: Node, value: Node, mask: Node) -> None:
    """A product with 0 would keep a NaN."""
    like = example_of(value)
    if value in product.all_input_nodes and like.is_floating_point():
        bools = blank_like(like, example_of(mask).shape, torch.bool)
        is_read = traced_call_before(product, bools, operator.ne, mask, 0)
        reals = blank_like(like, like.shape, like.dtype, like.requires_grad)
        product.replace_input_with(
            value, traced_call_before(product, reals, torch.where, is_read, value, 0.0)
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
    is_read = traced_call_before(
        node, blank_like(like, shape, torch.bool), operator.getitem, head, index
    )
    for operand in operands:
        gated, sizes, dtype = operand, example_of(operand).shape, example_of(operand).dtype
        if not sizes:  # with dimensions, it would take part in type promotion
            dtype = like.dtype
            gated = traced_call_before(
                node, blank_like(like, sizes, dtype, True), "to", gated, dtype
            )
        detached = traced_call_before(node, blank_like(like, sizes, dtype), "detach", gated)
        spread = blank_like(like, torch.broadcast_shapes(shape, sizes), dtype, True)
        node.replace_input_with(
            operand, traced_call_before(node, spread, torch.where, is_read, gated, detached)
        )
