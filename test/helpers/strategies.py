"""Hypothesis strategies. Hypothesis draws a tensor's layout, and a seed that fills its memory."""

import math

import numpy as np
import torch
from hypothesis import strategies as st
from support import ALL_DTYPES, WIDTHS, from_bytes

MASK_PATTERNS = [0.5, 0.0, 1.0, 0.01, 0.99, 0.1, "runs"]
_AROUND_VECTORS = [2, 3, 4, 1, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 256, 1000]

seeds = st.integers(0, 2**32 - 1)
thread_counts = st.sampled_from([1, 2, 3, 5])


def rarely(one_in):
    return st.sampled_from([False] * (one_in - 1) + [True])


def dtypes(among=ALL_DTYPES):
    """Each width is as likely as the others, since the width picks the kernel."""
    groups = [[dtype for dtype in among if dtype.itemsize == width] for width in WIDTHS]
    return st.one_of([st.sampled_from(group) for group in groups if group])


@st.composite
def shapes(draw, min_dims=0):
    """Tiny and empty, or around the vector lengths, or long enough for many tiles and threads."""
    budget = draw(st.sampled_from([0] * 4 + [3_000] * 7 + [40_000] * 5 + [500_000] * 4 + [2**21]))
    if budget == 0:
        sizes = st.sampled_from([1, 2, 3, 4, 5, 1, 2, 3, 0])
        return tuple(draw(st.lists(sizes, min_size=min_dims, max_size=max(5, min_dims))))
    shape = []
    for _ in range(draw(st.integers(max(min_dims, 1), 4)) - 1):
        room = budget // math.prod(shape)
        shape.append(draw(st.sampled_from([n for n in _AROUND_VECTORS if n <= room])))
    rest = budget // math.prod(shape)
    shape.insert(draw(st.integers(0, len(shape))), rest + draw(st.integers(0, min(rest - 1, 70))))
    return tuple(shape)


@st.composite
def broadcastable(draw, shape):
    """A shape that broadcasts to `shape`: itself, a row mask, an attention mask or any other."""
    kind = draw(st.sampled_from(["same", "same", "same", "rows", "leading", "any"]))
    cut = draw(st.integers(0, len(shape)))
    if kind == "same":
        return shape
    if kind == "rows":
        return shape[:cut] + (1,) * (len(shape) - cut)
    if kind == "leading":
        return shape[cut:]
    return tuple(1 if draw(st.booleans()) else size for size in shape)


@st.composite
def _strides(draw, shape, writable):
    kinds = ["contiguous"] * 4 + ["channels last", "permuted", "sliced", "mixed"]
    kind = draw(st.sampled_from(kinds if writable else [*kinds, "expanded", "expanded rows"]))
    order = list(range(len(shape)))
    if kind == "channels last" and len(shape) >= 3:
        order.append(order.pop(-3))
    elif kind in ("permuted", "mixed"):
        order = draw(st.permutations(order))
    stepped = draw(st.integers(0, len(shape))) if kind in ("sliced", "mixed") else None
    repeats_from = draw(st.integers(0, len(shape))) if kind == "expanded rows" else len(shape)
    strides, extent = [0] * len(shape), 1
    for d in reversed(order):
        if d >= repeats_from or (kind == "expanded" and draw(st.booleans())):
            continue
        strides[d] = extent * (draw(st.integers(2, 3)) if d == stepped else 1)
        padding = draw(st.integers(0, 1)) if stepped is not None else 0
        extent = strides[d] * max(shape[d], 1) + padding
    return strides, extent


def random_bits(generator, count, dtype):
    """Every bit pattern, NaN payloads and -0 included."""
    if dtype == torch.bool:
        return generator.integers(0, 2, count, np.uint8)
    size = count * dtype.itemsize
    return generator.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]


def _as_bytes(values, dtype):
    return torch.from_numpy(values).to(dtype).view(torch.uint8).numpy()


def small_numbers(generator, count, dtype):
    """Floats whose sums are exact in any order, and integers from the whole range."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return random_bits(generator, count, dtype)
    parts = 2 if dtype.is_complex else 1
    return _as_bytes(generator.integers(-9, 10, count * parts, np.int8), dtype.to_real())


def pixels(generator, count, dtype):
    if dtype == torch.uint8:
        return random_bits(generator, count, dtype)
    return _as_bytes(generator.random(count) * 4 - 1, dtype)


def mask_bytes(generator, count, pattern):
    """0 or 1, set with the probability `pattern`, or in runs of many lengths."""
    if pattern != "runs":
        return (generator.random(count, np.float32) < pattern).view(np.uint8)
    edges = np.sort(generator.integers(0, count + 1, generator.choice([1, 6, count // 100 + 1])))
    lengths = np.diff(edges, prepend=0, append=count)
    values = (np.arange(lengths.size) + generator.integers(2)) % 2
    return np.repeat(values.astype(np.uint8), lengths)


@st.composite
def tensors(draw, shape, dtype, content=random_bits, writable=False):
    """A CPU tensor with any strides, offset and alignment."""
    strides, extent = draw(_strides(shape, writable))
    offset = draw(st.sampled_from([0, 0, 0, 1, 3, 16, 21]))
    misalignment = draw(st.integers(1, 15)) if draw(rarely(5)) else 0
    memory = content(np.random.default_rng(draw(seeds)), offset + extent + 8, dtype)
    return from_bytes(memory, dtype, shape, strides, offset, misalignment)


@st.composite
def masks(draw, shape):
    """A bool tensor of any density. In some, a set byte is any number from 1 to 255."""
    pattern, any_byte = draw(st.sampled_from(MASK_PATTERNS)), draw(rarely(3))

    def content(generator, count, _dtype):
        values = mask_bytes(generator, count, pattern)
        return values * generator.integers(1, 256, count, np.uint8) if any_byte else values

    return draw(tensors(shape, torch.bool, content))


@st.composite
def destinations(draw, shape, dtype, in_place):
    """The `self` of masked_fill or masked_scatter. Only out of place may it be broadcast."""
    grows = not in_place and draw(rarely(4))
    own_shape = draw(broadcastable(shape)) if grows else shape
    return draw(tensors(own_shape, dtype, writable=in_place))


def broadcast_masks(shape):
    return broadcastable(shape).flatmap(masks)


@st.composite
def dims(draw, ndim):
    """A reduction's `dim`: None, an int, or a list in any order. Any of them may be negative."""
    chosen = draw(st.permutations(range(ndim)))[: draw(st.integers(0, ndim))]
    chosen = [d - ndim if draw(st.booleans()) else d for d in chosen]
    if len(chosen) == 1 and draw(st.booleans()):
        return chosen[0]
    return chosen or None
