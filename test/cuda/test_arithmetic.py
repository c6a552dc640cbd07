"""A card divides by way of a reciprocal, and sorts a NaN by its bits. So does the stand-in."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchmask

pytestmark = pytest.mark.cuda
BACKENDS = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])


def negative_nans(count):
    return torch.full((count,), -(2**22), dtype=torch.int32).view(torch.float32)


def test_the_device_has_both_traits():
    assert (torch.tensor([49.0], dtype=torch.float64).cuda() / 49).item() < 1
    assert torch.cat([torch.zeros(5000), negative_nans(1)]).cuda().sort().values[0].isnan()


def assert_as_on_the_cpu(step, calls, backend):
    compiled = torchmask.compile(step, static=True, backend=backend)
    for each in calls:
        got = compiled(*(x.cuda() for x in each))
        assert_close(got, step(*each), rtol=0, atol=0, check_device=False, equal_nan=True)


@BACKENDS
def test_a_histogram_has_exact_edges(backend):
    def step(labels, m):
        return torch.histc(labels[m].float(), bins=41, min=0, max=41)

    assert_as_on_the_cpu(step, [(torch.arange(41), torch.ones(41, dtype=torch.bool))], backend)


@BACKENDS
def test_a_count_is_divided_as_by_python(backend):
    def step(x, m):
        count = len(s := x[m])
        ends = int(count / 49), math.ceil(count / 75), int(49 / count)
        return torch.stack([s[:end].sum() for end in ends])

    calls = [(torch.ones(600), torch.arange(600) < n) for n in (49, 98, 525)]
    assert_as_on_the_cpu(step, calls, backend)


def test_order_statistics_with_a_negative_nan():
    def step(x, m):
        s = x[m]
        ranks = s.nanmedian(0), s.median(0), s.kthvalue(400), s.topk(1), s.topk(1, largest=False)
        return [each.values for each in ranks], s.argsort(stable=True)[-1]

    x = torch.cat([negative_nans(200), torch.arange(800.0)])
    assert_as_on_the_cpu(step, [(x, torch.arange(1000) < 900)], "aot_eager")
