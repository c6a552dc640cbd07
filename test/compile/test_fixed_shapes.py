"""The rules of the fixed-shape pass, with counts of 0, 1 and all, and NaN in dropped places."""

import re

import comparison
import programs
import pytest
from masked_code import arguments, assert_like_eager, function_of
from opinfos import with_the_pinned_op_db

import torchmask
from tools.rule_table import rule_table
from tools.toolchain import ROOT

STATIC_BY_DEFAULT = [
    # Pointwise operators and reductions
    "d = x[e].exp().log1p() - y[e]; return (d**2).mean() - 0.5 * d.mean() ** 2,",
    "return F.smooth_l1_loss(x[m], y[m]), F.mse_loss(x[e], y[e], reduction='sum')",
    "return (7 // (i[m] + 1)).sum(), (x[m] > 0).any(), (x[m] > -1).all(0)",
    "s = x[m] * 2; return s.amax(0), s.min(), s.argmax(), s.min(0).indices",
    "return x[m].var(0), x[e].std()",
    "return x[e].sum() / max(len(x[e]), 1), x[m].cumsum(0).square().sum()",
    "return (x[m].softmax(0) * y[m]).sum(), F.cross_entropy(x[m], i[m] % 3)",
    # Views
    "return x[m].flatten().view(-1, 3).t().sum(1), x[m, :].sum(0), x[:, m[:3]].isnan().sum()",
    "return x[m][0], x[e][-1] * 2",
    "return torch.cat([x[m], y[k], w]).cumsum(0).sum(0), x[m].flip(0).cumsum(0).sum()",
    "return x[m][::2].sum(), x[m][:2].sum(0), x[m][1:].sum()",
    # Contractions, gathers and sorts
    "return (x[m] @ w).tanh().sum(), x[m].t() @ y[m]",
    "return y[i[m]].sum(0), F.embedding(i[m], y).square().sum(), y[torch.where(e)].sum()",
    "s = x[e]; return s[s > 0].sum(), x.masked_select(m[:, None]).sin().sum()",
    "return x[m].sort(0).values.cumsum(0).sum(0), x[e].median()",
    # Writes
    "y[m] = x[m] * 2 + y[m]; return y,",
    "y[m, :] = x[m, :].sin(); y[e] *= 3; return y.flip(0) + 1,",
    "y[~m] += y[~m].cos(); y[m, 0] = 1.0; return y.t()[1:] * 1,",
    "y[m] = 0.9 * y[m] + 0.1 * w; return y,",
    "return y.masked_scatter(e, x[e].cos()), y.index_add(0, i[m], x[m])",
    "s = x[m]; s[:, 0] = 1.0; s.mul_(2); return s.sum(0),",
    # torchmask's own operators
    "return torchmask.masked_select(x, e).sum(), torchmask.pack(x, m)[0].sin().sum()",
]


@pytest.mark.parametrize("body", STATIC_BY_DEFAULT)
def test_it_is_static_and_agrees_with_eager_code(body):
    assert assert_like_eager(body)


@pytest.mark.parametrize("index", [0, 15, 16])
@pytest.mark.slow
def test_under_inductor_too(index):
    assert assert_like_eager(STATIC_BY_DEFAULT[index], backend="inductor")


def test_a_large_mask_that_travels_as_float16():
    body = "v = ~e & (y > -1); s = x[v]; return F.huber_loss(s, y[v]), s[s > 0].sum()"
    function, inputs = function_of(body), arguments(900, rows=1001, trains=True)
    assert torchmask.explain(function, static=True)(*inputs).static
    torchmask.verify(function, static=True)(*inputs)


@pytest.mark.parametrize("index", [0, 6, 15])
def test_without_gradients_too(index):
    assert assert_like_eager(STATIC_BY_DEFAULT[index], trains=False)


@pytest.mark.parametrize("capacity", [1.0, 100])
@pytest.mark.parametrize("index", [0, 11, 15])
def test_packed_to_a_capacity_too(index, capacity):
    assert assert_like_eager(STATIC_BY_DEFAULT[index], capacity=capacity)


VERDICTS = dict.fromkeys(range(12), comparison.PADDED) | dict.fromkeys(
    [1, 8, 9, 10], comparison.BROKEN
)


@with_the_pinned_op_db
@pytest.mark.parametrize(("seed", "verdict"), VERDICTS.items())
def test_a_generated_program(seed, verdict):
    assert programs.check(seed) == verdict


def test_the_manual_lists_the_operators_that_have_rules():
    manual = (ROOT / "docs/compile.md").read_text()
    listed = re.search(r"^\| Family \|.*?\n\n", manual, re.M | re.S)
    assert listed[0].strip() == rule_table(), "paste the output of: python -m tools.rule_table"
