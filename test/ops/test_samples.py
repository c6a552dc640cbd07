"""Selection along a later dimension, for each sample, of several tensors, and of sequences."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, assert_writes, no_sync, run, run_with_meta, thread_count, twin

import torchmask as tm

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def padded(rows, size, fill):
    return torch.cat([rows, rows.new_full((size, *rows.shape[1:]), fill)])[:size]


def samples_of(tensor, batch_dims):
    return tensor.reshape(math.prod(tensor.shape[:batch_dims]), *tensor.shape[batch_dims:])


def check_samples(device, x, mask, size, batch_dims):
    batch, row = mask.shape[:batch_dims], x.shape[mask.dim() :]
    options = {"batch_dims": batch_dims, "check": "none"}
    xs, masks = samples_of(x, batch_dims), samples_of(mask, batch_dims)
    rows = x.new_empty(len(xs), size, *row)
    indices, written, added = torch.empty(len(xs), size, dtype=torch.int64), xs.clone(), xs.clone()
    source = torch.randint(1, 99, rows.shape).to(x.dtype)
    for i, own in enumerate(masks):
        rows[i] = padded(xs[i][own], size, 7)
        indices[i] = padded(own.flatten().nonzero()[:, 0], size, -1)
        fits = own & (own.flatten().cumsum(0) <= size).view(own.shape)
        written[i][fits] = source[i, : fits.sum()]
        added[i][fits] += source[i, : fits.sum()]
    counts = masks[..., None].flatten(1).sum(1).view(batch)
    source = source.view(*batch, size, *row)
    packed = run_with_meta(tm.pack, device, x, mask, size, fill=7, **options)
    assert_same(packed, (rows.view(source.shape), counts))
    found = run_with_meta(tm.mask_indices, device, mask, size, **options)
    assert_same(found, (indices.view(*batch, size), counts))
    for expected, accumulate in ((written, False), (added, True)):
        options["accumulate"], expected = accumulate, expected.reshape(x.shape)
        assert_same(run_with_meta(tm.unpack, device, x, mask, source, **options), expected)
        assert_writes(expected, tm.unpack_, device, x, mask, source, **options)


@given(data=st.data())
def test_samples_in_any_layout(device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 2, 3, 3, 4, 9]), min_size=1, max_size=4))
    mask_dims = data.draw(st.integers(1, len(shape)))
    order = data.draw(st.permutations(range(len(shape))))
    step, start = data.draw(st.integers(1, 2)), data.draw(st.integers(0, 1))
    x = torch.randint(99, (start + step * math.prod(shape),)).to(data.draw(st.sampled_from(DTYPES)))
    x = x[start::step].view([shape[d] for d in order])
    x = x.permute([order.index(d) for d in range(len(shape))])
    distinct = [data.draw(st.sampled_from([size, size, 1])) for size in shape[:mask_dims]]
    mask = torch.rand(distinct) < data.draw(st.sampled_from([0, 0.5, 0.5, 1]))
    size, batch_dims = data.draw(st.integers(0, 12)), data.draw(st.integers(1, mask_dims))
    check_samples(device, x, mask.expand(shape[:mask_dims]), size, batch_dims)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        *[((3, 8400, 6), 4500), ((2, 5, 3001), 4), ((40, 33), 33)],
        # On CUDA, these count their chunks in a launch of their own.
        *[((2, 40001), 9000), ((3, 32769, 3), 20000), ((2, 300_001), 160_000)],
    ],
)
def test_large_samples(device, shape, size):
    with thread_count(3):
        check_samples(device, torch.randn(shape), torch.rand(shape[:2]) < 0.5, size, 1)


def test_a_failed_check_names_the_sample_and_writes_nothing():
    x, mask = torch.zeros(3, 5), torch.arange(5) < torch.tensor([[2], [1], [4]])
    with pytest.raises(RuntimeError, match="pack: in sample 2, mask selects 4 rows, but size is 3"):
        tm.pack(x, mask, 3, batch_dims=1)
    with pytest.raises(RuntimeError, match=r"mask_indices: in sample 1, .* check is \"exact\""):
        tm.mask_indices(mask, 2, batch_dims=1, check="exact")
    for accumulate in (False, True):
        with pytest.raises(RuntimeError, match="unpack_: in sample 2"):
            tm.unpack_(x, mask, torch.ones(3, 3), batch_dims=1, accumulate=accumulate)
    assert not x.any()


@pytest.mark.parametrize("dim", [1, 2, -3, -2])
@pytest.mark.parametrize("mask_dims", [1, 2])
def test_a_later_dimension(device, dim, mask_dims):
    x, first = torch.randn(2, 3, 5, 4), dim % 4
    mask = torch.rand(x.shape[first : first + mask_dims]) < 0.6
    index = (*[slice(None)] * first, mask)
    rows, count = run(tm.pack, device, x, mask, dim=dim, syncs=True)
    assert_same((rows, count), (x[index], mask.sum()))
    assert rows.is_contiguous()
    sized = run(tm.pack, device, x, mask, 21, dim=dim, fill=1)[0]
    assert_same(sized, padded(x[index].movedim(first, 0), 21, 1).movedim(0, first))
    expected = x.clone()
    expected[index] *= 2
    assert_same(run(tm.unpack, device, x, mask, sized.cpu() * 2, dim=dim), expected)
    assert_writes(expected, tm.unpack_, device, x, mask, sized.cpu(), dim=dim, accumulate=True)


@pytest.mark.parametrize("length", [0, 1, 63, 1025, 70001])
@pytest.mark.parametrize("share", [0, 0.4, 1])
@pytest.mark.parametrize("repeats", [False, True])
def test_several_tensors(device, length, share, repeats):
    mask = (torch.rand(length, 1 if repeats else 2) < share).expand(length, 2)
    tensors = [
        torch.randn(length, 2, 3),
        torch.randint(99, (2, length)).t(),
        mask.clone(),
        torch.ones(length, 2, 0),
    ]
    moved, fills = [twin(each, device) for each in tensors], (0.5, -1, True, 0)
    on_device = twin(mask, device)
    rows, count = tm.pack(moved, on_device)
    assert type(rows) is tuple
    assert_same((*rows, count), (*(each[mask] for each in tensors), mask.sum()))
    with no_sync(device):
        rows, _ = tm.pack(moved, on_device, length, fill=fills, check="none")
    assert_same(rows, [padded(x[mask], length, own) for x, own in zip(tensors, fills, strict=True)])


def test_later_tensors_use_the_first_ones_scan(device):
    x, mask = torch.arange(5000, device=device), torch.rand(5000, device=device) < 0.5
    rows, _, index = torch.ops.torchmask._pack_indexed.default(x, mask, 5000)
    assert_same(torch.ops.torchmask._pack_indexed.next(x, ~mask, 5000, 0, index), rows)


def test_several_tensors_by_sample_and_along_a_dimension():
    x, y, mask = torch.randn(3, 5, 2), torch.randn(3, 5), torch.rand(3, 5) < 0.5
    rows, counts = tm.pack((x, y), mask, 5, batch_dims=1, fill=(1, 2))
    assert_same((rows[1], counts), tm.pack(y, mask, 5, batch_dims=1, fill=2))
    assert_same(tm.pack((x, y), mask[0], dim=1)[0], (x[:, mask[0]], y[:, mask[0]]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
@pytest.mark.parametrize("size", [None, 5, 8, 3])
def test_unpad_and_repad(device, dtype, size):
    x, mask = torch.randn(3, 4, 2), torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]])
    check = "none" if size == 3 else "at_most"
    found = run(tm.unpad, device, x, mask.to(dtype), size, check=check, syncs=size is None)
    assert_same(found.rows, padded(x[mask.bool()], size or 5, 0))
    assert_same(found.cu_seqlens, torch.tensor([0, 2, 2, min(size or 5, 5)], dtype=torch.int32))
    assert_same(found.position_ids, padded(torch.tensor([0, 1, 0, 1, 2]), size or 5, 0))
    if size != 3:
        back = run(tm.repad, device, found.rows.cpu(), mask.to(dtype), fill=-1)
        assert_same(back, torch.where(mask.bool()[..., None], x, -1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, m: tm.pack(x, m, batch_dims=1), "pack: batch_dims needs a size"),
        (lambda x, m: tm.mask_indices(m, batch_dims=1), "mask_indices: batch_dims needs a size"),
        (lambda x, m: tm.pack(x, m, 2, batch_dims=3), "pack: batch_dims is 3"),
        (lambda x, m: tm.pack(x, m, 2, batch_dims=-1), "pack: batch_dims is -1"),
        (lambda x, m: tm.pack(x, m[0], 2, dim=1, batch_dims=1), "pack: batch_dims needs dim=0"),
        (lambda x, m: tm.pack(x, m, dim=1), "pack: mask of shape .* from dim 1 on"),
        (lambda x, m: tm.pack(x, m, dim=-4), "pack: mask of shape .* from dim -4 on"),
        (lambda x, m: tm.pack((), m), "pack: needs at least one tensor"),
        (lambda x, m: tm.pack((x, x), m, fill=(1,)), "2 tensors and 1 fills"),
        (lambda x, m: tm.pack((x, x[0]), m), "pack: mask of shape .* must match"),
        (lambda x, m: tm.unpack(x, m, x[:1], batch_dims=1), r"rows must have shape \[2, 3, 4\]"),
        (lambda x, m: tm.unpack(x, m[0], x[0], dim=1), "unpack: rows must have 3 dimensions"),
        (lambda x, m: tm.unpad(x, m[0]), r"unpad: mask must be \[B, T\]"),
        (lambda x, m: tm.repad(x[0], m.float()), "repad: .* dtype torch.float32"),
    ],
)
def test_errors(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        run(call, device, torch.ones(2, 3, 4), torch.ones(2, 3).bool(), syncs=True)
