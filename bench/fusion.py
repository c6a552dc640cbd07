"""Pointwise chains under plain torch.compile, through torchmask's operators and through stock's."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import torchmask
from bench.measure import OURS, STOCK, Case

STOCK_OPERATORS = SimpleNamespace(
    where=torch.where,
    masked_fill=torch.masked_fill,
    bool_add=torch.logical_or,
    bool_mul=torch.logical_and,
    bool_not=torch.logical_not,
)


def where_chain(ops: Any, x: Tensor, y: Tensor, mask: Tensor, other: Tensor) -> Tensor:
    return ops.where(mask, x * 2, y) + 1


def fill_chain(ops: Any, x: Tensor, y: Tensor, mask: Tensor, other: Tensor) -> Tensor:
    return ops.masked_fill(x * y, mask, 0.0).relu() - y


def computed_mask_chain(ops: Any, x: Tensor, y: Tensor, mask: Tensor, other: Tensor) -> Tensor:
    return ops.where(ops.bool_mul(x > 0, ops.bool_not(y > 1)), x * 2, y) + 1


def algebra_chain(ops: Any, x: Tensor, y: Tensor, mask: Tensor, other: Tensor) -> Tensor:
    return ops.where(ops.bool_mul(mask, ops.bool_not(other)), x * 2, y) + 1


def bools_only_chain(ops: Any, x: Tensor, y: Tensor, mask: Tensor, other: Tensor) -> Tensor:
    return ops.bool_add(mask, ops.bool_not(other))


def _case(chain: Callable[..., Tensor], label: str, *inputs: Tensor) -> Case:
    torch.compiler.reset()  # every case compiles the same few functions
    compiled = torch.compile(chain, fullgraph=True, dynamic=False)

    def run(ops: Any) -> Any:
        result = compiled(ops, *inputs)
        return torch.autograd.grad(result, inputs[0], inputs[1]) if result.requires_grad else result

    return Case(
        f"compiled {chain.__name__.replace('_', ' ')}, {label}",
        {OURS: lambda: run(torchmask), STOCK: lambda: run(STOCK_OPERATORS)},
        {STOCK: 1},
        tolerance=1e-6,
    )


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    x, y = torch.randn(2, 4096, 1024).unbind()
    random, other = (torch.rand(2, *x.shape) < 0.5).unbind()
    empty = torch.zeros_like(random)
    for chain in (where_chain, fill_chain, algebra_chain, bools_only_chain):
        yield _case(chain, "4M, random mask", x, y, random, other)
        yield _case(chain, "4M, empty mask", x, y, empty, empty.clone())
    yield _case(
        where_chain, "4M, empty mask, backward", x.clone().requires_grad_(), y, empty, other
    )
    yield _case(computed_mask_chain, "4M", x, y, random, other)
    yield _case(where_chain, "4M, mask of rows", x, y, random[:, :1].clone(), other)
    yield _case(where_chain, "4K, empty mask", x[:4], y[:4], empty[:4], other[:4])
