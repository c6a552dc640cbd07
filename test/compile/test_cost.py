"""The default pads cheap work on elements, and leaves costly or unknown work its graph break."""

import pytest
import torch

import torchmask

BOUNDARIES = torch.linspace(0, 2, 256)
CHEAP = {
    "arithmetic": lambda s: (s * 2 - 1).abs().clamp(max=1),
    "log": torch.log,
    "sigmoid": torch.sigmoid,
}
COSTLY = {
    "lgamma": torch.lgamma,
    "bucketize": lambda s: torch.bucketize(s, BOUNDARIES),
    "erfinv": torch.erfinv,
    "a power": lambda s: s**1.7,
    "logcumsumexp": lambda s: s.logcumsumexp(0),
    "one that has no price": torch.special.i0e,
}


@pytest.mark.parametrize("name", [*CHEAP, *COSTLY])
def test_a_large_selection(name):
    work, x = (CHEAP | COSTLY)[name], torch.rand(1 << 16)
    report = torchmask.explain(lambda x, m: work(x[m]).sum())(x, x < 0.02)
    assert report.static == (name in CHEAP)
    assert all("cost more" in each.reason for each in report.remaining)


@pytest.mark.parametrize("name", COSTLY)
def test_a_small_selection_is_padded_all_the_same(name):
    x = torch.rand(64)
    assert torchmask.explain(lambda x, m: COSTLY[name](x[m]).sum())(x, x < 0.5).static
