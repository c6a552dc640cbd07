"""The rules for order statistics, counting and attention, on what the sweep's operands lack: ties,
NaNs, selected tokens and sizes that data decides."""

import pytest
import torch
from branching import assert_static, compiled, each_of, masks, refusal_of, vector
from torch.nn.functional import scaled_dot_product_attention as attention

TIED = torch.tensor([2, 0, 2, 5, 0, 2])


def _with_nan(x):
    return torch.where(TIED == 5, torch.nan, x)


def medians(x, m):
    s = _with_nan(x)[m]
    return s.median(), s.nanmedian(), s.median(0).values, s.nanmedian(0).values


def quantiles(x, m):
    shares = torch.tensor([0, 0.4, 1], dtype=x.dtype)
    ways = ("linear", "lower", "higher", "nearest", "midpoint")
    found = [x[m].quantile(shares, interpolation=way) for way in ways]
    s = _with_nan(x.detach())[m]
    return *found, s.quantile(0.5), s.nanquantile(0.7, 0, keepdim=True)


def the_rank_is_a_count(x, m):
    return x[m].kthvalue((len(x[m]) + 1) // 2), x.kthvalue(m.sum().item())


def ties(x, m):
    values, inverse, counts = TIED[m].unique(return_inverse=True, return_counts=True)
    runs = (TIED[m] // 3).unique_consecutive(return_counts=True)[1]
    return TIED[m].mode().values, (values * counts).sum(), (x[m] * inverse).sum(), runs.max()


def histograms(x, m):
    s = x.detach()[m]
    return s.histc(4), s.histc(3, -0.5, 0.5), TIED[m].bincount(s, minlength=6).double()


def repeats(x, m):
    known = x.repeat_interleave(m.long() + m.long().flip(0).logical_not(), output_size=6)
    bounded = m.long() * 2, (x * 9).long() % 3, (x * 3).long().clamp(0, 2)
    return known, *(x.repeat_interleave(each).cumsum(0).sum() for each in bounded)


def members(x, m):
    odd = torch.where(TIED == 0, torch.inf, _with_nan(TIED.double()))
    among = torch.cat([odd[m], x[m], x[m]])  # of more than 12, torch would sort them
    found = torch.isin(odd.view(2, 3), among), torch.isin(TIED, among, invert=True)
    return *found, torch.isin(2, TIED[m]), (torch.isin(odd[m], odd.flip(0)[:3]) * x[m]).sum()


@each_of(medians, quantiles, the_rank_is_a_count, ties, histograms, repeats, members)
def test_a_statistic(function):
    assert_static(function, [(vector(seed), mask) for seed, mask in enumerate(masks())])


def test_a_bincount_that_is_returned_asserts_its_size():
    step = compiled(lambda numbers: numbers.bincount(minlength=6))
    assert torch.equal(step(TIED), TIED.bincount(minlength=6))
    with pytest.raises(RuntimeError, match="below minlength"):
        step(TIED + 1)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, m: TIED[m].bincount().max(), "minlength="),
        (lambda x, m: x.repeat_interleave(x.long().abs()).sum(), "output_size="),
    ],
)
def test_a_size_with_no_bound_is_refused(function, advice):
    assert advice in refusal_of(function)


def queries(q, k, bias, m):
    return attention(q[:, :, m], k, k, bias[m])


def keys(q, k, bias, m):
    return attention(q, k[:, :, m], q[:, :, m], bias[:, m])


def causal(q, k, bias, m):
    return attention(q[:, :, m], k[:, :, m].flip(2), k[:, :, m], is_causal=True)


@each_of(queries, keys, causal)
def test_attention_over_selected_tokens(function):
    q, k = (vector(seed, 48).detach().view(1, 2, 6, 4).requires_grad_() for seed in (0, 1))
    bias = vector(2, 36).detach().view(6, 6)

    def step(*arguments):
        return function(*arguments).cumsum(2).square().sum(2)

    assert_static(step, [(q, k, bias, mask) for mask in masks() if mask.any()])


@pytest.mark.parametrize("reduce", [torch.amax, torch.logsumexp])
def test_rows_without_the_diagonal_at_a_second_batch_size(reduce):
    def step(scores):
        n = len(scores)
        return reduce(scores[~torch.eye(n, dtype=torch.bool)].view(n, -1), 1)

    assert_static(step, [(torch.randn(n, n).double().requires_grad_(),) for n in (6, 5, 7)])
