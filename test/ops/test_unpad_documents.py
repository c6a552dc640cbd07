"""unpad's `documents` and `cover`, against loops in Python."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_equal, run

import torchmask as tm


def lengths_of(numbers):
    runs = (each for row in numbers.tolist() for each in itertools.groupby(row))
    return [len(list(tokens)) for number, tokens in runs if number]


@given(data=st.data())
def test_documents_and_cover(device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    shape = data.draw(st.integers(0, 4)), data.draw(st.integers(1, 9))
    dtype = data.draw(st.sampled_from([torch.int64, torch.int32, torch.uint8, torch.bool]))
    numbers = torch.randint(data.draw(st.integers(1, 4)), shape).to(dtype)
    lengths, x = lengths_of(numbers), torch.randn(*shape, 2)
    documents = len(lengths) + data.draw(st.integers(0, 3))
    size = data.draw(st.none() | st.integers(sum(lengths), sum(lengths) + 20))
    cover = size is not None and data.draw(st.booleans())
    options = {"documents": documents, "cover": cover}
    rows, bounds, positions = run(tm.unpad, device, x, numbers, size, syncs=size is None, **options)

    spare = len(rows) - sum(lengths)
    expected = lengths + [0] * (documents - len(lengths))
    for n in range(math.ceil(size / shape[1]) if cover else 0):
        expected.append(min(max(spare - n * shape[1], 0), shape[1]))
    assert bounds.dtype == torch.int32 and bounds.tolist() == [0, *itertools.accumulate(expected)]
    assert positions.tolist() == [n for each in lengths for n in range(each)] + [0] * spare
    assert_equal(rows[: sum(lengths)], x[numbers != 0])


def test_without_a_check_the_bounds_cover_what_fits(device):
    x, numbers = torch.ones(2, 4), torch.tensor([[1, 1, 2, 0], [1, 2, 2, 3]])
    for size, documents, expected in ((4, 5, [0, 2, 3, 4, 4, 4, 4]), (8, 2, [0, 2, 3, 7, 8])):
        found = run(
            tm.unpad, device, x, numbers, size, check="none", documents=documents, cover=True
        )
        assert found[1].tolist() == expected


def test_rows_of_no_length():
    x, numbers = torch.ones(2, 0, 3), torch.ones(2, 0, dtype=torch.int64)
    assert tm.unpad(x, numbers, 0, documents=2, cover=True).cu_seqlens.tolist() == [0, 0, 0]
    with pytest.raises(RuntimeError, match="sequences of length 0"):
        tm.unpad(x, numbers, 1, cover=True)


def attention_that_writes_only_its_sequences(tokens, bounds):
    written = [
        each.softmax(0) * each for each in tokens[: bounds[-1]].split(bounds.diff().tolist())
    ]
    return torch.cat([*written, tokens.new_full(tokens[bounds[-1] :].shape, math.nan)])


def test_cover_keeps_unwritten_rows_out_of_the_gradients():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]])
    weight = torch.randn(3, 3, requires_grad=True)

    def gradient(size, cover):
        tokens, bounds, _ = tm.unpad(x, mask, size, cover=cover)
        loss = tm.repad(
            attention_that_writes_only_its_sequences(tokens, bounds) @ weight, mask
        ).sum()
        return torch.autograd.grad(loss, weight)[0]

    assert gradient(8, cover=False).isnan().all()
    assert_close(gradient(8, cover=True), gradient(None, cover=False))


@pytest.mark.slow
def test_it_compiles_once_as_one_graph():
    def function(x, numbers):
        return tuple(tm.unpad(x, numbers, x.shape[0] * x.shape[1], documents=30, cover=True))

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for shape, stance in (((3, 5), "default"), ((4, 7), "fail_on_recompile")):
        given = torch.randn(*shape, 2), torch.randint(3, shape)
        with torch.compiler.set_stance(stance):
            assert_equal(compiled(*given), function(*given))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cover": True}, ValueError, "cover needs a size"),
        ({"documents": -1}, ValueError, "documents must not be negative"),
        ({"documents": 2}, RuntimeError, "more documents than"),
        ({"documents": 2, "size": 4, "check": "exact"}, RuntimeError, "more documents than"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        tm.unpad(torch.ones(1, 4), torch.tensor([[1, 2, 2, 1]]), **options)
