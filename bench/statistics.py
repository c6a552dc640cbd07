"""Softmax, statistics and batched packing, beside stock code, inductor and a clone."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torchmask
from bench.inputs import random_mask, with_backward
from bench.measure import LIMIT, OURS, STOCK, Case

INDUCTOR, BIAS = "inductor", "adding a bias"


def _beside(name: str, ours: Any, stock: Any, x: Tensor, mask: Tensor, target: float = 1) -> Case:
    torch.compiler.reset()
    contenders = {
        OURS: partial(ours, x, mask),
        STOCK: partial(stock, x, mask),
        INDUCTOR: partial(torch.compile(stock, fullgraph=True, dynamic=False), x, mask),
        f"{LIMIT}: clone": x.clone,
    }
    return Case(name, contenders, {STOCK: target, INDUCTOR: 1}, tolerance=1e-4)


def _filled(function: Callable[..., Tensor], dim: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, mask: function(x.masked_fill(~mask, -math.inf), dim)


def _variance(x: Tensor, mask: Tensor) -> Tensor:
    count = mask.sum()
    return ((x - (x * mask).sum() / count).square() * mask).sum() / (count - 1)


def _whiten(x: Tensor, mask: Tensor) -> Tensor:
    return (x - (x * mask).sum() / mask.sum()) * (_variance(x, mask) + 1e-8).rsqrt() * mask


def _rows_and_columns() -> Iterator[Case]:
    targets = {"softmax": 8, "log_softmax": 1, "logsumexp": 12, "argmax": 12}
    for shape, dim, of_clone in (
        ((4096, 1024), 1, 0.5),
        ((4096, 1000), 0, 0.4),
        ((65536, 18), 1, 0.2),
        ((64, 50257), 1, 0.5),
    ):
        x, mask = torch.randn(shape), random_mask(*shape)
        mask[:, 0] = True
        for name, target in targets.items():
            case = _beside(
                f"masked_{name}, {list(shape)} along {dim}",
                partial(getattr(torchmask, f"masked_{name}"), dim=dim),
                _filled(getattr(torch, name), dim),
                x,
                mask,
                target if (shape, dim) == ((4096, 1024), 1) else 1,
            )
            case.targets |= {f"{LIMIT}: clone": of_clone} if name == "softmax" else {}
            yield case
    x, mask = torch.randn(4096, 1024), random_mask(4096, 1024)
    yield _beside("masked_var, all of [4096, 1024]", torchmask.masked_var, _variance, x, mask, 8)
    yield _beside("masked_whiten, all of [4096, 1024]", torchmask.masked_whiten, _whiten, x, mask)
    x.requires_grad_()
    both_ways = {
        OURS: with_backward(torchmask.masked_softmax, x, mask),
        STOCK: with_backward(_filled(torch.softmax, -1), x, mask),
    }
    yield Case("masked_softmax and backward, [4096, 1024]", both_ways, {STOCK: 1}, tolerance=1e-4)


def _attention() -> Case:
    scores = torch.randn(8, 12, 512, 512)
    mask = (torch.arange(512) < torch.randint(128, 513, (8, 1)))[:, None, None]
    bias = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
    name = "masked_softmax, [8, 12, 512, 512] under padding"
    case = _beside(name, torchmask.masked_softmax, _filled(torch.softmax, -1), scores, mask, 4)
    case.contenders = {**case.contenders, BIAS: lambda: (scores + bias).softmax(-1)}
    case.targets[BIAS] = 2
    return case


def _packing() -> Iterator[Case]:
    boxes, mask = torch.randn(64, 8400, 6), random_mask(64, 8400)

    def loop() -> Tensor:
        kept = [sample[own] for sample, own in zip(boxes, mask, strict=True)]
        return torch.stack([functional.pad(rows, (0, 0, 0, 4500 - len(rows))) for rows in kept])

    contenders = {
        OURS: lambda: torchmask.pack(boxes, mask, 4500, batch_dims=1)[0],
        STOCK: loop,
        f"{LIMIT}: the loop without padding": lambda: list(map(Tensor.__getitem__, boxes, mask)),
        f"{LIMIT}: clone": boxes.clone,
    }
    yield Case("pack, [64, 8400, 6] by sample", contenders, {STOCK: 5})
    for length in (8400, 1 << 20):
        keep = random_mask(length)
        tensors = torch.randn(length, 4), torch.randn(length), torch.arange(length), keep.clone()
        contenders = {
            OURS: partial(
                lambda *given: torchmask.pack(*given)[0], tensors, keep, length // 2 + 4000
            ),
            "four calls": partial(_one_by_one, tensors, keep, length // 2 + 4000),
        }
        yield Case(f"pack of four tensors, {length} rows", contenders, {"four calls": 1})


def _one_by_one(tensors: Any, mask: Tensor, size: int) -> list[Tensor]:
    return [torchmask.pack(each, mask, size)[0] for each in tensors]


def cases() -> Iterator[Case]:
    yield _attention()
    yield from _rows_and_columns()
    yield from _packing()
