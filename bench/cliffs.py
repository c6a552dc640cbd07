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
    for density, skipped, goal in ((0.5, 0, 1), (0.5, 3, 0.95), (0.99, 3, 0.95), (0.01, 3, 0.95)):
        x, y = (values(4 * MEGA + skipped)[skipped:] for _ in range(2))
        mask = random_mask(len(x), density=density)
        contenders = {OURS: partial(torchmask.where, mask, x, y), ADD: partial(torch.add, x, y)}
        aligned = "misaligned" if skipped else "aligned"
        yield Case(f"where, 4M float32, {density:.0%}, {aligned}", contenders, {ADD: goal})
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


def _backward_alone(
    function: Callable[[Tensor, Tensor], Tensor], x: Tensor, mask: Tensor
) -> Contender:
    result = function(x, mask)
    return partial(torch.autograd.grad, result, x, torch.ones_like(result), retain_graph=True)


def _filled(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(~mask, -torch.inf)


def _mean(x: Tensor, mask: Tensor, keepdim: bool = False) -> Tensor:
    return (x * mask).sum(1, keepdim) / mask.sum(1, keepdim)


def gradients() -> Iterator[Case]:
    stock: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "sum": _multiply_and_sum,
        "mean": _mean,
        "amax": lambda x, mask: _filled(x, mask).amax(1),
        "var": lambda x, mask: (
            ((x - _mean(x, mask, True)).square() * mask).sum(1) / (mask.sum(1) - 1)
        ),
        "logsumexp": lambda x, mask: _filled(x, mask).logsumexp(1),
        "softmax": lambda x, mask: _filled(x, mask).softmax(1),
        "log_softmax": lambda x, mask: _filled(x, mask).log_softmax(1).masked_fill(~mask, 0),
    }
    x = torch.randn(32, 512, 768, requires_grad=True)
    for label, mask in (("token", random_mask(32, 512, 1)), ("element", random_mask(*x.shape))):
        for name, theirs in stock.items():
            ours = partial(getattr(torchmask, f"masked_{name}"), dim=1)
            if name == "log_softmax":
                ours = partial(ours, fill=0)
            contenders = {
                OURS: _backward_alone(ours, x, mask),
                STOCK: _backward_alone(theirs, x, mask),
                CLONE: x.detach().clone,
            }
            goals = {STOCK: 1} | ({CLONE: 0.4} if name == "amax" else {})
            title = f"backward of masked_{name}, [32,512,768], {label} mask"
            yield Case(title, contenders, goals, tolerance=1e-3)
