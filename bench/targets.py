"""The headline work, on one thread, with the least ratio that each rival should show."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as v2

import torchmask
from bench.filters import installed_rivals
from bench.inputs import (
    COMPOSED,
    MEAN,
    MEGA,
    STD,
    drop_ins,
    inductor,
    numpy_rivals,
    random_mask,
    values,
    with_backward,
)
from bench.measure import LIMIT, OURS, STOCK, Case

# At 50%: against stock, against the limit, and against the others.
ELEMENTWISE: dict[str, tuple[float, float, dict[str, float]]] = {
    "masked_select": (15, 0.8, {"NumPy": 3}),
    "masked_scatter_": (8, 0.8, {}),
    "masked_fill": (6, 0.85, {"inductor": 5}),
    "where": (6, 0.85, {"inductor": 5}),
}


def indices(mask: Tensor, count: int) -> Tensor:
    return torch.nonzero_static(mask.flatten(), size=count).squeeze(1)


def elementwise(density: float) -> Iterator[Case]:
    x, mask = values(4 * MEGA), random_mask(4 * MEGA, density=density)
    count = int(mask.sum())
    other, written = x + 1, x.clone()
    composed = {
        "masked_select": lambda: x.index_select(0, indices(mask, count)),
        "masked_scatter_": lambda: written.index_copy_(0, indices(mask, count), x[:count]),
    }
    compiled: dict[str, tuple[Any, ...]] = {
        "masked_fill": (lambda x, mask: x.masked_fill(mask, 7), x, mask),
        "where": (lambda mask, x, other: torch.where(mask, x, other), mask, x, other),
    }
    numpy = numpy_rivals(x, mask)
    for case in drop_ins(f"4M float32, {density:.0%}", x, mask):
        name = case.name.partition(",")[0]
        if name not in ELEMENTWISE:
            continue
        stock, limit, others = (
            ELEMENTWISE[name] if density == 0.5 else (2, ELEMENTWISE[name][1], {"NumPy": 1})
        )
        limits = {rival: limit for rival in case.contenders if rival.startswith(LIMIT)}
        case.targets = {STOCK: stock, **limits, **others}
        rival = (
            {COMPOSED: composed[name]}
            if name in composed
            else {"inductor": inductor(*compiled[name])}
        )
        if name == "masked_select":
            rival |= {label: make(x, mask) for label, make in installed_rivals().items()}
        case.contenders = {**case.contenders, "NumPy": numpy[name], **rival}
        yield case


def count() -> Case:
    mask = random_mask(4 * MEGA)
    contenders = {
        OURS: partial(torchmask.bool_sum, mask),
        STOCK: partial(torch.count_nonzero, mask),
        "NumPy": partial(np.count_nonzero, mask.numpy()),
    }
    return Case("bool_sum, 4M", contenders, {STOCK: 4, "NumPy": 1})


def multimodal_merge() -> Case:
    text = values(2, 1024, 2048, dtype=torch.bfloat16).requires_grad_()
    image = values(2 * 576, 2048, dtype=torch.bfloat16).requires_grad_()
    is_image = torch.zeros(2, 1024, 1, dtype=torch.bool)
    is_image[0, 5:581] = is_image[1, 40:616] = True
    mask = is_image.expand_as(text)

    def by_index(text: Tensor, image: Tensor) -> Tensor:
        return text.flatten(0, 1).index_copy(0, indices(is_image, len(image)), image).view_as(text)

    contenders = {
        OURS: with_backward(torchmask.masked_scatter, text, mask, image),
        STOCK: with_backward(torch.masked_scatter, text, mask, image),
        COMPOSED: with_backward(by_index, text, image),
        f"{LIMIT}: three clones": lambda: [each.detach().clone() for each in (text, text, image)],
    }
    return Case("multimodal merge, forward and backward", contenders, {STOCK: 15, COMPOSED: 1.5})


def token_batch() -> Iterator[Case]:
    x, mask = values(32, 512, 768, dtype=torch.bfloat16), random_mask(32, 512)
    rows, kept = x.flatten(0, 1), int(mask.sum())
    contenders: dict[str, Any] = {
        OURS: lambda: torchmask.pack(x, mask, kept)[0],
        STOCK: lambda: x[mask],
        COMPOSED: lambda: rows.index_select(0, indices(mask, kept)),
        f"{LIMIT}: kept rows": rows[:kept].clone,
    }
    targets = {STOCK: 2.5, COMPOSED: 1, f"{LIMIT}: kept rows": 0.85}
    yield Case("pack, [32,512,768] bfloat16", contenders, targets)

    wide, column = x.float(), mask[..., None]

    def multiply_and_sum(x: Tensor, mask: Tensor) -> Tensor:
        return (x * mask).sum(1) / mask.sum(1)

    contenders = {
        OURS: partial(torchmask.masked_mean, wide, column, 1),
        STOCK: partial(multiply_and_sum, wide, column),
        "inductor": inductor(multiply_and_sum, wide, column),
        f"{LIMIT}: sum": partial(wide.sum, 1),
    }
    targets = {STOCK: 3, f"{LIMIT}: sum": 1}
    yield Case("masked_mean, [32,512,768] float32", contenders, targets, tolerance=1e-4)


def images() -> Iterator[Case]:
    batch = torch.rand(32, 3, 224, 224)
    contenders: dict[str, Any] = {
        OURS: partial(torchmask.normalize, batch, MEAN, STD),
        STOCK: partial(v2.normalize, batch, MEAN, STD),
        "inductor": inductor(lambda x: v2.normalize(x, MEAN, STD), batch),
        f"{LIMIT}: clone": batch.clone,
    }
    targets = {STOCK: 1.6, "inductor": 1, f"{LIMIT}: clone": 0.9}
    yield Case("normalize, [32,3,224,224] float32", contenders, targets, tolerance=1e-5)

    photos = torch.randint(256, (32, 224, 224, 3), dtype=torch.uint8).permute(0, 3, 1, 2)

    def convert_last(photos: Tensor) -> Tensor:
        return v2.normalize(v2.to_dtype(photos, scale=True), MEAN, STD).contiguous()

    def convert_first(photos: Tensor) -> Tensor:
        planar = v2.to_dtype(photos.contiguous(), torch.float32, scale=True)
        return v2.normalize(planar, MEAN, STD, inplace=True)

    options: dict[str, Any] = {"dtype": torch.float32, "memory_format": torch.contiguous_format}
    contenders = {
        OURS: partial(torchmask.normalize, photos, MEAN, STD, scale=1 / 255, **options),
        STOCK: partial(convert_last, photos),
        COMPOSED: partial(convert_first, photos),
        # Left to itself, inductor emits scalar code for this.
        "inductor": inductor(convert_last, photos, force_vectors=True),
        "inductor, scalar": partial(torch.compile(convert_first), photos),
    }
    targets = {STOCK: 8, "inductor": 1, "inductor, scalar": 1}
    yield Case("uint8 interleaved to planar float32", contenders, targets, tolerance=1e-5)


def small_calls() -> Iterator[Case]:
    x, mask = values(64), random_mask(64)
    calls: list[tuple[str, str, tuple[Any, ...]]] = [
        ("masked_select", "masked_select", (x, mask)),
        ("masked_scatter", "masked_scatter", (x, mask, x)),
        ("masked_scatter_", "masked_scatter_", (x.clone(), mask, x)),
        ("masked_fill", "masked_fill", (x, mask, 7)),
        ("masked_fill_", "masked_fill_", (x.clone(), mask, 7)),
        ("where", "where", (mask, x, x + 1)),
        ("bool_add", "logical_or", (mask, ~mask)),
        ("bool_not", "logical_not", (mask,)),
        ("bool_sum", "sum", (mask,)),
        ("bool_any", "any", (mask,)),
    ]
    for name, aten, arguments in calls:
        contenders = {
            OURS: partial(getattr(torch.ops.torchmask, name), *arguments),
            STOCK: partial(getattr(torch.ops.aten, aten), *arguments),
        }
        yield Case(f"{name}, 64 elements through torch.ops", contenders, {STOCK: 1})


def cases() -> Iterator[Case]:
    for density in (0.5, 0.01, 0.99):
        yield from elementwise(density)
    yield count()
    yield multimodal_merge()
    yield from token_batch()
    yield from images()
    yield from small_calls()
