"""The layouts that have a path of their own, at every width and density, over several threads."""

import math

import numpy as np
import pytest
import strategies as some
import torch
from support import assert_same, assert_writes, run, thread_count

import torchmask

DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64, torch.complex128]


def unchanged(tensor):
    return tensor


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


# The shape of the data, that of the mask, and what is then done to each.
LAYOUTS = {
    "contiguous": ((300_007,), (300_007,), unchanged, unchanged),
    "rows": ((4, 301, 200), (4, 301, 1), unchanged, unchanged),
    "expanded rows": ((4, 301, 200), (4, 301, 1), unchanged, lambda m: m.expand(-1, -1, 200)),
    "long rows": ((5, 70_001), (5, 1), unchanged, unchanged),
    "rows of 2": ((70_001, 2), (70_001, 1), unchanged, unchanged),
    "rows of 3": ((70_001, 3), (70_001, 1), unchanged, unchanged),
    "rows of 4": ((70_001, 4), (70_001, 1), unchanged, unchanged),
    "columns of 3": ((70_001, 3), (3,), unchanged, unchanged),
    "key padding": ((3, 4, 131, 131), (3, 1, 1, 131), unchanged, unchanged),
    "causal": ((3, 4, 131, 131), (131, 131), unchanged, unchanged),
    "transposed": ((401, 503), (503, 401), torch.t, unchanged),
    "transposed mask": ((401, 503), (503, 401), unchanged, torch.t),
    "channels last": ((2, 3, 150, 171), (2, 1, 150, 171), channels_last, unchanged),
    "cropped": ((401, 503), (401, 400), lambda x: x[:, 50:450], unchanged),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(device, layout, dtype):
    shape, mask_shape, arrange, arrange_mask = LAYOUTS[layout]
    generator = np.random.default_rng(0)
    memory = some.random_bits(generator, 2 * math.prod(shape), dtype)
    x, y = map(arrange, torch.from_numpy(memory).view(dtype).view(2, *shape))
    source = y.flatten()
    for pattern, threads in [(0.5, 1), (0.01, 2), (0.99, 3), ("runs", 2)]:
        mask = torch.from_numpy(some.mask_bytes(generator, math.prod(mask_shape), pattern))
        mask = arrange_mask(mask.bool().view(mask_shape))
        with thread_count(1):
            selected, blended = x.masked_select(mask), torch.where(mask, y, x)
            scattered, filled = x.masked_scatter(mask, source), x.masked_fill(mask, 7)
        with thread_count(threads):
            assert_same(run(torchmask.masked_select, device, x, mask, syncs=True), selected)
            assert_same(run(torchmask.where, device, mask, y, x), blended)
            assert_same(run(torchmask.masked_scatter, device, x, mask, source), scattered)
            assert_writes(scattered, torchmask.masked_scatter_, device, x, mask, source)
            assert_writes(filled, torchmask.masked_fill_, device, x, mask, 7)


def test_the_most_dimensions_that_cannot_merge(device):
    x = torch.arange(2.0**16).view([2] * 16 + [1] * 8).permute(*reversed(range(24)))
    mask = torch.rand(x.shape) < 0.5
    assert_same(run(torchmask.masked_select, device, x, mask, syncs=True), x[mask])
    assert_same(run(torchmask.where, device, mask, x, 0), torch.where(mask, x, 0))
    odd = list(range(1, 24, 2))
    assert_same(run(torchmask.masked_amax, device, x, mask, odd, empty=0), (x * mask).amax(odd))
