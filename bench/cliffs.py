"""Everyday shapes beside a plain pass over their memory, as density, row or alignment changes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchmask
from bench.inputs import INTEGERS, MEAN, MEGA, STD, random_mask, values
from bench.measure import LIMIT, OURS, STOCK, Case, Contender

CLONE, ADD, AT_HALF = f"{LIMIT}: clone", f"{LIMIT}: add", f"{LIMIT}: itself at 50%"
DENSITIES = (0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.8, 0.95, 0.99)
ROW_BYTES = (3, 5, 6, 7, 9, 12, 16, 20, 24, 32, 40, 48, 63, 64, 96)


def densities() -> Iterator[Case]:
    for label, length in (("256K", MEGA // 4), ("4M", 4 * MEGA)):
        half = random_mask(length)
        for density in DENSITIES:
            mask = random_mask(length, density=density)
            goal = {AT_HALF: 0.95} if density < 0.5 else {}
            for dtype in INTEGERS:
                x, source = values(length, dtype=dtype), values(length, dtype=dtype)
                calls: dict[str, Callable[[Tensor], Tensor]] = {
                    "masked_select": partial(torchmask.masked_select, x),
                    "masked_scatter_": partial(torchmask.masked_scatter_, x, source=source),
                }
                for name, call in calls.items():
                    contenders = {OURS: partial(call, mask), AT_HALF: partial(call, half)}
                    where = f"{label} of {dtype.itemsize} bytes, {density:.1%}"
                    yield Case(f"{name}, {where}", contenders, goal)
    for density in (0.01, 0.05, 0.5, 0.99):
        mask = random_mask(4 * MEGA, density=density)
        indices = {
            OURS: partial(_first, torchmask.mask_indices, mask),
            "NumPy": partial(np.flatnonzero, mask.numpy()),
        }
        yield Case(f"mask_indices, 4M, {density:.0%}", indices, {"NumPy": 1.2})


def _first(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)[0]


def rows() -> Iterator[Case]:
    goals = {3: 0.4, 12: 0.7}
    for width in ROW_BYTES:
        x = values(12 * MEGA // width, width, dtype=torch.uint8)
        for density in (0.05, 0.5, 0.95):
            mask = random_mask(len(x), density=density)
            kept = x[mask]
            packs = {OURS: partial(_first, torchmask.pack, x, mask, len(kept)), CLONE: x.clone}
            unpacks = {OURS: partial(torchmask.unpack, x, mask, kept), CLONE: x.clone}
            goal = {CLONE: goals[width]} if density == 0.5 and width in goals else {}
            yield Case(f"pack, rows of {width} bytes, {density:.0%}", packs, goal)
            yield Case(f"unpack, rows of {width} bytes, {density:.0%}", unpacks)
    for length in (8, 16, 24, 31, 50, 100, 200):
        x = values(4 * MEGA // length, length)
        mask = random_mask(*x.shape)
        contenders = {
            OURS: partial(torchmask.masked_sum, x, mask, 1),
            STOCK: partial(_multiply_and_sum, x, mask),
        }
        goal = {STOCK: 3 if length == 24 else 1}
        yield Case(f"masked_sum, rows of {length}", contenders, goal, tolerance=1e-4)


def _multiply_and_sum(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum(1)


def _then_read(write: Contender) -> Tensor:
    return write().sum()


def streams() -> Iterator[Case]:
    for density in (0.5, 0.99, 0.01):  # the suite `targets` has the aligned ones
        x, y = (values(4 * MEGA + 3)[3:] for _ in range(2))
        mask = random_mask(len(x), density=density)
        contenders = {OURS: partial(torchmask.where, mask, x, y), ADD: partial(torch.add, x, y)}
        yield Case(f"where, 4M float32, {density:.0%}, misaligned", contenders, {ADD: 0.85})
    for megabytes in (2, 4, 8, 16, 32, 64):
        x, y = values(megabytes * MEGA // 4), values(megabytes * MEGA // 4)
        contenders = {
            OURS: partial(_then_read, partial(torchmask.where, random_mask(len(x)), x, y)),
            ADD: partial(_then_read, partial(torch.add, x, y)),
        }
        yield Case(f"where and a sum of it, {megabytes} MB", contenders)
    batch = torch.rand(32, 3, 224, 224).bfloat16()
    contenders = {OURS: partial(torchmask.normalize, batch, MEAN, STD), CLONE: partial(batch.clone)}
    yield Case("normalize, [32,3,224,224] bfloat16", contenders, {CLONE: 0.7})


def _backward_alone(result: Tensor, x: Tensor, grad: Tensor) -> Contender:
    return partial(torch.autograd.grad, result, x, grad, retain_graph=True)


def _filled(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(~mask, -torch.inf)


def _mean(x: Tensor, mask: Tensor, dim: Any = 1, keepdim: bool = False) -> Tensor:
    return (x * mask).sum(dim, keepdim) / mask.sum(dim, keepdim)


def _variance(x: Tensor, mask: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    squares = (x - _mean(x, mask, dim, True)).square() * mask
    return squares.sum(dim, keepdim) / (mask.sum(dim, keepdim) - 1)


STATISTICS: dict[str, Callable[..., Tensor]] = {
    "softmax": lambda x, mask, dim: _filled(x, mask).softmax(dim),
    "log_softmax": lambda x, mask, dim: _filled(x, mask).log_softmax(dim).masked_fill(~mask, 0),
    "logsumexp": lambda x, mask, dim: _filled(x, mask).logsumexp(dim),
    "var": _variance,
    "std": lambda x, mask, dim: _variance(x, mask, dim).sqrt(),
    "whiten": lambda x, mask, dim: (
        (x - _mean(x, mask, dim, True)) * (_variance(x, mask, dim, True) + 1e-8).rsqrt() * mask
    ),
}


def _beside_stock(name: str, theirs: Any, x: Tensor, mask: Tensor, dim: Any) -> dict[str, Any]:
    options = {"fill": 0} if name == "log_softmax" else {}
    ours = partial(getattr(torchmask, f"masked_{name}"), dim=dim, **options)
    grad = torch.randn_like(ours(x, mask))
    return {
        OURS: _backward_alone(ours(x, mask), x, grad),
        STOCK: _backward_alone(theirs(x, mask, dim), x, grad),
        CLONE: x.detach().clone,
    }


def gradients() -> Iterator[Case]:
    x, mask = torch.randn(4096, 1000, requires_grad=True), random_mask(4096, 1000)
    for dim in (1, 0, (0, 1)):
        for name, theirs in STATISTICS.items():
            if "softmax" not in name or dim != (0, 1):
                title = f"backward of masked_{name}, [4096,1000] along {dim}"
                goals = {STOCK: 1, CLONE: 0.4}
                yield Case(title, _beside_stock(name, theirs, x, mask, dim), goals, tolerance=1e-3)
    plain: dict[str, Callable[..., Tensor]] = {
        "sum": lambda x, mask, dim: _multiply_and_sum(x, mask),
        "mean": _mean,
        "amax": lambda x, mask, dim: _filled(x, mask).amax(dim),
    }
    x = torch.randn(32, 512, 768, requires_grad=True)
    for label, mask in (("token", random_mask(32, 512, 1)), ("element", random_mask(*x.shape))):
        for name, theirs in (plain | STATISTICS).items():
            goals = {STOCK: 1} | ({CLONE: 0.4} if name == "amax" else {})
            title = f"backward of masked_{name}, [32,512,768], {label} mask"
            yield Case(title, _beside_stock(name, theirs, x, mask, 1), goals, tolerance=1e-3)
