"""Writing in place: overlap, conjugate and negative views, and version counters."""

import functools
import itertools

import pytest
import torch
from catalogue import WRITERS, each_case, inputs
from hypothesis import given
from hypothesis import strategies as st
from support import F, T, assert_close, assert_same, no_sync, run, twin

import torchmask

LAZY_VIEWS = {
    "plain": lambda tensor: tensor,
    "conjugate": torch.conj,
    "negative": torch._neg_view,
    "both": lambda tensor: torch._neg_view(tensor).conj(),
}


@each_case(WRITERS)
def test_it_returns_self_and_bumps_only_that_version(device, case):
    args = inputs()
    x, y, mask = (twin(arg, device) for arg in args)
    view = x[0]
    before = [each._version for each in (x, view, y, mask)]
    with no_sync(device):
        assert case.ours(x, y, mask) is x
    after = [each._version for each in (x, view, y, mask)]
    assert [new > old for new, old in zip(after, before, strict=True)] == [T, T, F, F]
    assert_same(x, case.stock(*args))


@each_case(WRITERS)
def test_a_copy_on_write_twin_is_left_alone(device, case):
    x, y, mask = (arg.to(device) for arg in inputs())
    before = x.clone()
    case.ours(torch._lazy_clone(x), y, mask)
    assert_same(x, before)


@each_case(WRITERS)
@pytest.mark.parametrize("shift", [0, 1, -1, 1000, -1000])
def test_an_argument_may_overlap_self(device, case, shift):
    x, _, mask = inputs(70, 401)
    memory = torch.randn(x.numel() + 2000)

    def views(memory):
        return [memory[start : start + x.numel()].view(x.shape) for start in (1000, 1000 + shift)]

    result = run(lambda memory, mask: case.ours(*views(memory), mask), device, memory, mask)
    assert_same(result, case.stock(*views(memory), mask))


def test_self_may_be_its_own_source(device):
    mask = torch.tensor([F, T, T, T, T])
    result = run(lambda x, m: torchmask.masked_scatter_(x, m, x), device, torch.arange(5.0), mask)
    assert result.tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("mask_of", [lambda x: x, torch.t, lambda x: x[0], lambda x: x[:, :1]])
def test_the_mask_may_overlap_self(device, mask_of):
    x, source = torch.rand(2, 300, 300) < 0.5
    filled = run(lambda x: torchmask.masked_fill_(x, mask_of(x), False), device, x)
    assert_same(filled, x.masked_fill(mask_of(x), False))
    expected = x.masked_scatter(mask_of(x), source)
    scattered = run(lambda x, s: torchmask.masked_scatter_(x, mask_of(x), s), device, x, source)
    assert_same(scattered, expected)
    unpacked = run(
        lambda x, s: torchmask.unpack_(x, mask_of(x).expand_as(x), s.flatten()), device, x, source
    )
    assert_same(unpacked, expected)


def test_the_statistics_may_overlap_the_image(device):
    image = torch.rand(3, 40, 50) + 1
    result = run(lambda x: torchmask.normalize_(x, x[0, 0, :3], x[0, 1, :3]), device, image)
    assert_same(result, (image - image[0, 0, :3, None, None]) / image[0, 1, :3, None, None])


@each_case(WRITERS)
@pytest.mark.parametrize("kind", ["expanded", "unfolded"])
def test_a_self_whose_elements_share_memory_is_refused(device, case, kind):
    _, y, mask = (arg.to(device) for arg in inputs(4, 5))
    memory = torch.ones(3, 14, device=device)
    x = memory[:, None, :5].expand(3, 4, 5) if kind == "expanded" else memory.unfold(1, 5, 3)
    with pytest.raises(RuntimeError, match=r"^\w+_: .*share memory"):
        case.ours(x, y, mask)
    assert (memory == 1).all()


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=4))
def test_shared_memory_is_detected_exactly(device, axes):
    shape, strides = zip(*axes, strict=True)
    addresses = torch.arange(200).as_strided(shape, strides)
    memory = torch.zeros(200, device=device)
    args = memory.as_strided(shape, strides), torch.ones(shape, device=device).bool(), 1
    if addresses.unique().numel() < addresses.numel():
        with pytest.raises(RuntimeError, match="share memory"):
            torchmask.masked_fill_(*args)
    else:
        torchmask.masked_fill_(*args)
        assert_same(memory.nonzero()[:, 0], addresses.unique())


@each_case(having="moves")
def test_reading_conjugate_and_negative_views(device, case):
    x, y, mask = inputs(dtype=torch.complex64)
    for first, second in itertools.product(LAZY_VIEWS.values(), repeat=2):
        result = run(case.ours, device, first(x), second(y), mask, syncs=case.syncs)
        resolved = (view.resolve_conj().resolve_neg() for view in (first(x), second(y)))
        assert_close(result, case.stock(*resolved, mask))


@each_case(without="moves indices bool")
def test_computing_on_a_negative_view(device, case):
    x, y, mask = inputs()
    views = [torch.complex(each, each).conj().imag for each in (x, y)]
    assert all(view.is_neg() for view in views)
    assert_close(run(case.ours, device, *views, mask), case.stock(-x, -y, mask))


@each_case(WRITERS)
def test_writing_through_conjugate_and_negative_views(device, case):
    x, y, mask = inputs(dtype=torch.complex64 if "moves" in case.traits else torch.float32)
    for first, second in itertools.product(LAZY_VIEWS.values(), repeat=2):
        base = x.to(device, copy=True)
        run(functools.partial(case.ours, first(base)), device, second(y), mask)
        resolved = (view.resolve_conj().resolve_neg() for view in (first(x), second(y)))
        assert_close(first(base), case.stock(*resolved, mask))


def test_a_conjugate_view_means_its_values(device):
    x, mask = torch.tensor([1 + 2j, 3 + 4j]).conj(), torch.tensor([T, F])
    assert run(torchmask.masked_select, device, x, mask, syncs=True).tolist() == [1 - 2j]
    assert run(torchmask.masked_fill_, device, x, mask, 5 + 6j).tolist() == [5 + 6j, 3 - 4j]
