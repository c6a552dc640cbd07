"""Under static=True, no assert fails where eager code runs, but for a user's own assumptions."""

import math

import comparison
import pytest
import torch
from branching import compiled, masks, place_of, refusal_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchmask

PROGRAMS = {
    "logsumexp": lambda s: (s.logsumexp(-1).sum(), s.logsumexp(0).exp(), s.logsumexp((0, 1)).exp()),
    "diagonal": lambda s: [(s.diagonal(k) * s.diagonal(k).cumsum(0)).sum() for k in (-1, 0, 2)],
    "a square diagonal": lambda s: [(s @ s.T).diagonal(k).sum() for k in (0, 1)],
    "NumPy's names": lambda s: s.logsumexp(axis=0, keepdims=True).exp(),
    "powers": lambda s: s.sum() * (-1) ** len(s) + (len(s) - 3.0) ** 2.0,
    "diff": lambda s: (s.diff(dim=0).square().sum(), s.diff(2, 0).square().sum()),
    "trapezoid": lambda s: torch.trapezoid(s, dx=0.5, dim=0) * math.cos(len(s)),
    "diff's strides": lambda s: (
        (d := s.diff(dim=-1)).view(-1).sum() + s.T.diff().stride(0) + d.stride(1)
    ),
    "roll": lambda s: s.roll(1, 0).cumsum(0).square().sum(),
    "cummax": lambda s: s.detach().cummax(0).values.sum(),
    "cumprod": lambda s: s.detach().cumprod(0).sum(),
    "cdist": lambda s: torch.cdist(s, s + 1).sum(),
    "logsigmoid": lambda s: functional.logsigmoid(s).sum(),
    "pooling": lambda s: functional.adaptive_avg_pool2d(s.view(-1, 1, 2, 2), 1).sum(),
    "attention": lambda s: functional.scaled_dot_product_attention(*[s[None, None]] * 3).sum(),
    "median": lambda s: (s.detach() * 9).long().median(),
    "a short index": lambda s: s.gather(1, s[1:].argsort(1)).sum(0),
}


def calls(*more):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(6, 4, generator=generator).double().requires_grad_()
    return [(x, mask, *more) for mask in masks()]


def assert_static(function, given):
    verdict = comparison.verdict_on(function, given, static=True, backend="aot_eager")
    assert verdict == comparison.PADDED


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_any_count(program):
    assert_static(lambda x, m: program(x[m]), calls())


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_norm_of_nothing_keeps_its_statistics(training):
    layer = nn.BatchNorm1d(4).double().train(training)
    assert_static(lambda x, m, layer: layer(x[m]).square().sum(0), calls(layer))


@pytest.mark.parametrize("affine", [False, True])
def test_an_instance_norm_of_no_samples_fails_only_where_eager_code_does(affine):
    layer = nn.InstanceNorm1d(2, affine=affine).double()
    assert_static(lambda x, m, layer: layer(x[m].view(-1, 2, 2)).exp().sum(0), calls(layer))


@pytest.mark.parametrize("part", [slice(1), slice(-1, None)])
def test_a_slice_that_is_meant_to_broadcast_is_refused(part):
    assert "s[0]" in refusal_of(lambda x, m: ((s := x[m]) - s[part]).sum(), *calls()[0])


def test_the_extreme_of_several_numbers_treats_nan_as_python_does():
    def step(x, m):
        mean = x[m].mean().item()
        return x * (min([9.0, mean]) + max(-9.0, mean, -8.0) + max(v for v in (-9.0, mean)))

    assert_static(step, calls())


def test_a_function_transform_needs_no_mask():
    assert_static(lambda x, m: torch.func.grad(lambda t: t.sin().sum())(x), calls()[:1])


def test_a_schedule_of_a_count():
    def step(x, m):
        count = len(x[m])
        return x * (count / 8 if count < 2 else math.cos(math.pi * count / 20))

    assert_static(step, calls())


def test_a_grad_mode_from_data_is_refused():
    def step(x, m):
        with torch.set_grad_enabled(bool(m.any())):
            return x * 2

    assert "Python needs a number" in refusal_of(step, *calls()[0])


def test_an_affine_grid_of_any_number_of_samples():
    def step(x, m):
        theta = torch.cat([x, x[:, :2]], 1)[m].view(-1, 2, 3)
        return functional.affine_grid(theta, [len(theta), 1, 2, 3], align_corners=False).sum(0)

    assert_static(step, calls())


@torch.compiler.allow_in_graph
def ones_for_nothing(s):
    return s.sum(0) if s.numel() else s.new_ones(4)


@torch.compiler.allow_in_graph
def interpolate_towards_one(s):
    return (s + 1) / 2


def test_a_function_is_not_taken_for_torchs_by_its_name():
    assert_static(lambda x, m: interpolate_towards_one(x[m].T).sum(), calls())


def test_an_unknown_shortcut_is_refused_and_the_advice_works():
    def step(x, m):
        return ones_for_nothing(x[m])

    def guarded(x, m):
        return ones_for_nothing(s) if len(s := x[m]) else x[0]

    message = refusal_of(step, *calls()[0])
    assert "another way in ones_for_nothing" in message and place_of(step, 1) in message
    assert_static(guarded, calls())


def test_a_checkpoint_keeps_both_errors_and_refusals():
    def in_a_checkpoint(function):
        return lambda x, m: checkpoint(lambda x: function(x[m]), x, use_reentrant=False)

    assert_static(in_a_checkpoint(lambda s: s.norm(math.inf)), calls())
    assert "another way" in refusal_of(in_a_checkpoint(ones_for_nothing), *calls()[0])


@pytest.mark.parametrize(
    "of", [lambda n: n * 0.7 + n * 0.1, lambda n: abs(n * 0.7) * 10, lambda n: n // 0.1]
)
def test_arithmetic_that_torch_would_round_otherwise_keeps_its_break(of):
    def step(x, m):
        return x[:1] * int(of(len(x[m])))

    given = [(torch.ones(10), torch.arange(10) < n) for n in (3, 10)]
    assert comparison.verdict_on(step, given[:1], backend="aot_eager") == comparison.BROKEN
    assert "round it otherwise" in refusal_of(step, *given[1])


@pytest.mark.parametrize("to_integer", [int, math.floor, math.ceil, round])
def test_an_integer_of_nan_is_an_error(to_integer):
    step = compiled(lambda x, m: x * to_integer(x[m].mean().item()))
    step(*calls()[0])
    with pytest.raises(RuntimeError, match="cannot convert NaN"):
        step(*calls()[1])


def test_a_check_that_a_number_equals_a_size_keeps_its_message():
    def step(x, m):
        if m.sum().item() != len(x):
            raise ValueError("a target is in no cluster")
        return x.exp()

    compiled(step)(*calls()[-1])
    with pytest.raises(RuntimeError, match="a target is in no cluster"):
        compiled(step)(*calls()[0])


def test_a_variance_with_no_degrees_of_freedom_has_eager_codes_gradient():
    assert "Name the dimensions" in refusal_of(lambda x, m: x[m].var(correction=5), *calls()[0])
    assert_static(lambda x, m: x[m].flatten().var(0, correction=5), calls())


def test_unchecked_packing_by_sample_is_harmless_on_a_side():
    def step(x, m):
        if m.any():
            places = torchmask.mask_indices(x > 0, 2, batch_dims=1, check="none")[0]
            return (torchmask.pack(x, x > 0, 2, batch_dims=1, check="none")[0] * places).sum()
        return x.sum()

    assert_static(step, calls())
