"""Looks for cliffs: every drop-in against its namesake, as one thing at a time changes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as v2

import torchmask
from bench.inputs import MEAN, MEGA, STD, drop_ins, long_runs, random_mask, values, with_backward
from bench.measure import LIMIT, ON_ONE_THREAD, OURS, STOCK, Case

SIZES = {"64": 64, "4K": 4096, "64K": 65536, "640K": 655360, "6.4M": 6710886, "64M": 64 * MEGA}
DENSITIES = (0, 0.01, 0.5, 0.99, 1)
BASE = 4 * MEGA


def sizes() -> Iterator[Case]:
    for label, size in SIZES.items():
        x, mask = values(size), random_mask(size)
        yield from drop_ins(f"{label} float32, one thread", x, mask)
        for case in drop_ins(f"{label} float32, two threads", x, mask, threads=2):
            alone = {
                name + ON_ONE_THREAD: run for name, run in case.contenders.items() if name != STOCK
            }
            case.contenders = {**case.contenders, **alone}
            case.targets[OURS + ON_ONE_THREAD] = 1
            yield case


def widths() -> Iterator[Case]:
    masks = {f"{density:.0%}": random_mask(BASE, density=density) for density in DENSITIES}
    masks["long runs"] = long_runs(BASE)
    for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.float64):
        x = values(BASE, dtype=dtype)
        for label, mask in masks.items():
            yield from drop_ins(f"{str(dtype).removeprefix('torch.')}, {label}", x, mask)
    x = values(BASE, dtype=torch.complex128)
    yield from drop_ins("complex128, 50%", x, masks["50%"])


def _layouts(mask: Callable[..., Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    square = values(2048, 2048)
    yield "both transposed", square.t(), mask(2048, 2048).t()
    yield "data transposed", square.t(), mask(2048, 2048)
    yield "mask transposed", square, mask(2048, 2048).t()
    yield "every other column", values(2048, 4096)[:, ::2], mask(2048, 2048)
    for channels in (3, 64):
        batch = values(192 // channels, 128, 128, channels).permute(0, 3, 1, 2)
        yield f"channels-last, C={channels}", batch, mask(*batch.shape)
        yield f"channels-last, C={channels}, pixel mask", batch, mask(len(batch), 1, 128, 128)
    for length in (2, 3, 4):
        yield f"rows of {length}", values(MEGA, length), mask(MEGA, 1)
    yield "rows of 3 uint8", values(MEGA, 3, dtype=torch.uint8), mask(MEGA, 1)
    yield "3 of 4 columns", values(MEGA, 4)[:, :3], mask(MEGA, 3)
    yield "column mask on rows of 4", values(MEGA, 4), torch.tensor([True, False, True, True])
    yield "rows of 768", values(8, 512, 768), mask(8, 512, 1)
    scores = values(4, 4, 512, 512)
    yield "attention, [B,1,1,T]", scores, mask(4, 1, 1, 512)
    yield "attention, causal [T,T]", scores, torch.ones(512, 512, dtype=torch.bool).triu(1)


def layouts() -> Iterator[Case]:
    for density in (0.01, 0.5, 0.99):
        for label, x, mask in _layouts(partial(random_mask, density=density)):
            yield from drop_ins(f"{label}, {density:.0%}", x, mask)


def backward() -> Iterator[Case]:
    for label, shape, mask_shape in (
        ("64", (64,), (64,)),
        ("4M", (BASE,), (BASE,)),
        ("attention", (4, 4, 512, 512), (4, 1, 1, 512)),
    ):
        x, other = values(*shape).requires_grad_(), values(*shape).requires_grad_()
        mask = random_mask(*mask_shape)
        calls: dict[str, tuple[Any, ...]] = {
            "masked_select": (x, mask),
            "masked_scatter": (x, mask, other),
            "masked_fill": (x, mask, 7),
            "where": (mask, x, other),
        }
        for name, arguments in calls.items():
            contenders = {
                OURS: with_backward(getattr(torchmask, name), *arguments),
                STOCK: with_backward(getattr(torch, name), *arguments),
            }
            yield Case(f"{name} and its backward, {label}", contenders, {STOCK: 1})


def images() -> Iterator[Case]:
    for channels in (1, 3, 4, 16):
        mean, std = (MEAN * 6)[:channels], (STD * 6)[:channels]
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            for layout in (torch.contiguous_format, torch.channels_last):
                batch = torch.rand(48 // channels, channels, 224, 224)
                batch = batch.to(dtype, memory_format=layout)
                contenders = {
                    OURS: partial(torchmask.normalize, batch, mean, std),
                    STOCK: partial(v2.normalize, batch, mean, std),
                    f"{LIMIT}: clone": batch.clone,
                }
                name = f"normalize, C={channels}, {dtype}, {layout}".replace("torch.", "")
                yield Case(name, contenders, {STOCK: 1}, tolerance=0.02)


def _multiply_and_sum(x: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    return (x * mask).sum(dim)


def _fill_and_amax(x: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    return torch.where(mask, x, -torch.inf).amax(() if dim is None else dim)


def reductions() -> Iterator[Case]:
    for shape, dim in (
        ((2048, 2048), None),
        ((2048, 2048), 0),
        ((2048, 2048), 1),
        ((65536, 64), 1),
        ((MEGA, 4), 0),
        ((MEGA, 4), 1),
        ((4, MEGA), 0),
    ):
        mask, nothing = random_mask(*shape), torch.zeros(shape, dtype=torch.bool)
        where = f"{list(shape)}, dim={dim}"
        rivals: list[tuple[str, str, Any, tuple[Any, ...]]] = [
            ("bool_sum", where, torch.count_nonzero, (mask, dim)),
            ("bool_any", where, torch.any, (nothing, dim)),
        ]
        for dtype in ("float32", "bfloat16"):
            arguments = (values(*shape, dtype=getattr(torch, dtype)), mask, dim)
            rivals.append(("masked_sum", f"{dtype} {where}", _multiply_and_sum, arguments))
            rivals.append(("masked_amax", f"{dtype} {where}", _fill_and_amax, arguments))
        for name, label, stock, given in rivals:
            contenders = {
                OURS: partial(getattr(torchmask, name), *given),
                STOCK: partial(stock, *given),
            }
            yield Case(f"{name}, {label}", contenders, {STOCK: 1}, tolerance=0.01)


def bool_algebra() -> Iterator[Case]:
    a, b = random_mask(2048, 2048), random_mask(2048, 2048)
    calls: list[tuple[str, Any, Any, tuple[Tensor, ...]]] = [
        ("bool_add, 4M", torchmask.bool_add, torch.bitwise_or, (a, b)),
        ("bool_mul, 4M", torchmask.bool_mul, torch.bitwise_and, (a, b)),
        ("bool_mul, column by row", torchmask.bool_mul, torch.bitwise_and, (a[:, :1], b[:1])),
        ("bool_not, 4M", torchmask.bool_not, torch.bitwise_not, (a,)),
        (
            "mask_indices, 4M",
            lambda m: torchmask.mask_indices(m)[0],
            lambda m: m.view(-1).nonzero()[:, 0],
            (a,),
        ),
    ]
    for name, ours, stock, arguments in calls:
        contenders = {OURS: partial(ours, *arguments), STOCK: partial(stock, *arguments)}
        yield Case(name, contenders, {STOCK: 1})


def fresh_outputs() -> Iterator[Case]:
    """Run while every large result is a new mapping, so that each call pays its page faults."""
    x, mask = values(16 * MEGA), random_mask(16 * MEGA)
    for case in drop_ins("64 MB, fresh pages", x, mask):
        if not case.name.partition(",")[0].endswith("_"):
            rivals = {name: case.contenders[name] for name in (OURS, STOCK)}
            case.contenders = {**rivals, f"{LIMIT}: clone": x.clone}
            case.targets[f"{LIMIT}: clone"] = 1
            yield case
