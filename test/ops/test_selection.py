"""masked_select, masked_scatter, pack, unpack and mask_indices against stock indexing."""

import numpy as np
import pytest
import strategies as some
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ALL_DTYPES,
    COMPLEX,
    FLOATS,
    INTEGERS,
    NUMERIC,
    UNSIGNED,
    F,
    T,
    assert_same,
    assert_writes,
    bits,
    from_bytes,
    plain,
    run,
    run_with_meta,
    thread_count,
)

import torchmask

CHECKS = st.sampled_from(["at_most", "exact", "none"])


def rows_on_offer(draw, count, check):
    """A number of rows that `check` allows for `count` set positions."""
    if check == "exact":
        return count
    if check == "none" and draw(st.booleans()):
        return draw(st.integers(0, count))
    return count + draw(st.sampled_from([0, 1, 7]))


def padded(rows, size, fill):
    return torch.cat([rows[:size], fill.expand(max(size - len(rows), 0), *rows.shape[1:])])


def first_set(mask, most):
    return mask & (mask.flatten().cumsum(0).view(mask.shape) <= most)


def leading_mask(draw, shape):
    return draw(some.masks(shape[: len(shape) - draw(st.integers(0, len(shape)))]))


@given(st.data(), some.shapes(), some.dtypes(), some.thread_counts)
def test_masked_select(device, data, shape, dtype, threads):
    own_shape = data.draw(some.broadcastable(shape)) if data.draw(some.rarely(4)) else shape
    x, mask = data.draw(some.tensors(own_shape, dtype)), data.draw(some.broadcast_masks(shape))
    with thread_count(threads):
        result = run(torchmask.masked_select, device, x, mask, syncs=True)
    assert_same(result, torch.masked_select(bits(x), plain(mask)).view(dtype))


@given(st.data(), some.shapes(), some.dtypes(), some.thread_counts, st.booleans())
def test_masked_scatter(device, data, shape, dtype, threads, in_place):
    x = data.draw(some.destinations(shape, dtype, in_place))
    mask = data.draw(some.broadcast_masks(shape))
    count = int(torch.broadcast_tensors(plain(mask), x)[0].sum())
    source_shape = data.draw(st.sampled_from([(count,), (count + 5,), (count // 3 + 1, 3)]))
    source = data.draw(some.tensors(source_shape, dtype))
    expected = bits(x).masked_scatter(plain(mask), bits(source)).view(dtype)
    with thread_count(threads):
        if in_place:
            assert_writes(expected, torchmask.masked_scatter_, device, x, mask, source)
        else:
            result = run_with_meta(torchmask.masked_scatter, device, x, mask, source)
            assert_same(result, expected)
            assert result.is_contiguous()


@given(st.data(), some.shapes(), some.dtypes(NUMERIC), some.thread_counts, CHECKS)
def test_pack_to_a_size(device, data, shape, dtype, threads, check):
    x, mask = data.draw(some.tensors(shape, dtype)), leading_mask(data.draw, shape)
    rows = bits(x)[plain(mask)]
    size, fill = rows_on_offer(data.draw, len(rows), check), data.draw(st.sampled_from([1, 2, 64]))
    with thread_count(threads):
        result = run_with_meta(torchmask.pack, device, x, mask, size, fill=fill, check=check)
    expected = padded(rows, size, bits(torch.tensor(float(fill)).to(dtype)))
    assert_same(result, (expected.view(dtype), torch.tensor(len(rows))))
    assert result[0].is_contiguous()


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), some.shapes(), some.dtypes(), some.thread_counts, CHECKS)
def test_pack_without_a_size(device, data, shape, dtype, threads, check):
    x, mask = data.draw(some.tensors(shape, dtype)), leading_mask(data.draw, shape)
    with thread_count(threads):
        result = run(torchmask.pack, device, x, mask, check=check, syncs=True)
    rows = bits(x)[plain(mask)]
    assert_same(result, (rows.view(dtype), torch.tensor(len(rows))))


def add(a, b):
    """Stock torch cannot add the wide unsigned types, but their signed twins wrap the same way."""
    return (bits(a) + bits(b)).view(a.dtype) if a.dtype in UNSIGNED else a + b


@pytest.mark.parametrize("accumulate", [False, True])
@given(data=st.data(), shape=some.shapes(), threads=some.thread_counts, check=CHECKS)
def test_unpack(device, accumulate, data, shape, threads, check):
    addable = [*FLOATS, *INTEGERS, *UNSIGNED, *COMPLEX, torch.bool]
    dtype = data.draw(some.dtypes(addable if accumulate else ALL_DTYPES))
    content = some.small_numbers if accumulate else some.random_bits
    in_place = data.draw(st.booleans())
    x = data.draw(some.tensors(shape, dtype, content, writable=in_place))
    mask = leading_mask(data.draw, shape)
    size = rows_on_offer(data.draw, int(plain(mask).sum()), check)
    rows = data.draw(some.tensors((size, *shape[mask.dim() :]), dtype, content))

    expected, served = bits(x), first_set(plain(mask), size)
    update = bits(rows)[: int(served.sum())]
    if accumulate:
        update = bits(add(expected[served].view(dtype), update.view(dtype)))
    expected[None][served[None]] = update
    expected, options = expected.view(dtype), {"accumulate": accumulate, "check": check}
    with thread_count(threads):
        if in_place:
            assert_writes(expected, torchmask.unpack_, device, x, mask, rows, **options)
        else:
            assert_same(run_with_meta(torchmask.unpack, device, x, mask, rows, **options), expected)


@given(st.data(), some.shapes().flatmap(some.masks), some.thread_counts, CHECKS)
def test_mask_indices(device, data, mask, threads, check):
    indices = torch.from_numpy(np.flatnonzero(plain(mask).numpy()))
    count = torch.tensor(len(indices))
    size, fill = rows_on_offer(data.draw, len(indices), check), data.draw(st.integers(-5, 2**40))
    with thread_count(threads):
        sized = run_with_meta(torchmask.mask_indices, device, mask, size, fill=fill, check=check)
        unsized = run(torchmask.mask_indices, device, mask, syncs=True)
    assert_same(sized, (padded(indices, size, torch.tensor(fill)), count))
    assert_same(unsized, (indices, count))


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(device, dtype):
    memory = some.random_bits(np.random.default_rng(0), 600, dtype)
    x, y = torch.from_numpy(memory).view(dtype).view(2, 300)
    mask = torch.rand(300) < 0.5

    def round_trips(x, y, mask):
        rows, _ = torchmask.pack(x, mask, 300)
        return (
            torchmask.unpack(y, mask, rows),
            torchmask.masked_scatter(y, mask, torchmask.masked_select(x, mask)),
            torchmask.where(mask, x, y),
        )

    expected = torch.where(mask, bits(x), bits(y)).view(dtype)
    assert_same(run(round_trips, device, x, y, mask, syncs=True), [expected] * 3)


@pytest.mark.parametrize("view", [torch.conj, torch.t, torch.detach])
def test_an_unaligned_complex128_source_that_must_be_copied(view):
    """torch's own copy crashes on it."""
    values = torch.randn(3, 3, dtype=torch.complex128)
    memory = values.flatten().view(torch.uint8).numpy()
    x = from_bytes(memory, values.dtype, (3, 3), (3, 1), misalignment=8)
    mask = ~torch.eye(3, dtype=torch.bool)
    assert_same(
        torchmask.masked_scatter_(x, mask, view(x)), values.masked_scatter(mask, view(values))
    )


def test_selection_follows_the_logical_order_not_the_memory(device):
    x, mask = torch.arange(6).view(3, 2).t(), torch.tensor([T, F, T])
    assert run(torchmask.masked_select, device, x, mask, syncs=True).tolist() == [0, 4, 1, 5]
    target, everywhere = torch.zeros(3, 2).t(), torch.ones(2, 3, dtype=torch.bool)
    result = run(torchmask.masked_scatter_, device, target, everywhere, torch.arange(6.0))
    assert result.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_default_fills(device):
    x, mask = torch.tensor([5.0, 6.0, 7.0]), torch.tensor([F, T, F])
    assert run(torchmask.pack, device, x, mask, 3)[0].tolist() == [6, 0, 0]
    assert run(torchmask.mask_indices, device, mask, 3)[0].tolist() == [1, -1, -1]


def test_a_size_may_cut_through_a_repeated_mask_entry(device):
    x, mask = torch.arange(12.0).view(3, 4), torch.tensor([[T], [F], [T]]).expand(3, 4)
    rows, count = run(torchmask.pack, device, x, mask, 6, check="none")
    assert (rows.tolist(), count.item()) == ([0, 1, 2, 3, 8, 9], 8)
    result = run(torchmask.unpack, device, x, mask, -torch.ones(6), check="none")
    assert result.tolist() == [[-1, -1, -1, -1], [4, 5, 6, 7], [-1, -1, 10, 11]]
