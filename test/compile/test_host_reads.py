"""`explain` and static=True on calls that wait for a GPU, though every shape is fixed."""

import pytest
import torch
from torch.nn import functional

import torchmask


def report_on(function, *arguments, **options):
    return torchmask.explain(function, backend="aot_eager", **options)(*arguments)


def headline(report):
    return str(report).splitlines()[0]


def test_a_head_counts_on_the_host_unless_it_has_a_capacity():
    def step(hidden, weight, target):
        return functional.cross_entropy(hidden @ weight.T, target)

    given = torch.randn(256, 256), torch.randn(272, 256), torch.tensor([1, -100] * 128)
    counting, bounded = report_on(step, *given), report_on(step, *given, head_capacity=128)
    assert counting.rewritten and not counting.static and "no host sync" not in headline(counting)
    assert "head_capacity" in counting.host_reads[0].advice
    assert bounded.rewritten and bounded.static and "no host sync" in headline(bounded)


def grouped(x, weights, ends):
    return torch._grouped_mm(x, weights.mT, ends)


def groups(dtype, device):
    x, weights = (torch.ones(*shape, 16, dtype=dtype, device=device) for shape in ([16], [2, 16]))
    return x, weights, torch.tensor([8, 16], dtype=torch.int32, device=device)


def test_on_the_cpu_nothing_waits():
    given = groups(torch.bfloat16, "cpu")
    report = report_on(grouped, *given, static=True)
    assert report.static and headline(report).startswith("static on the CPU alone")
    assert torchmask.compile(grouped, static=True, backend="aot_eager")(*given).eq(16).all()


@pytest.mark.cuda
def test_on_a_card_a_grouped_product_is_static_only_with_a_kernel(monkeypatch):
    given = groups(torch.bfloat16, "cuda")
    if torch.cuda.get_device_capability()[0] in (9, 10):
        assert report_on(grouped, *given, static=True).static
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    assert not report_on(grouped, *given).static
    with pytest.raises(RuntimeError, match="reads its offsets on the host"):
        torchmask.compile(grouped, static=True, backend="aot_eager")(*given)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.linalg.inv(x), "error codes"),
        (lambda x: x.histc(4), "its range"),
        (lambda x: x.cpu() + 1, "copy between devices"),
    ],
)
def test_other_calls_that_wait_are_named(function, words):
    report = report_on(function, torch.eye(3).cuda())
    assert not report.static and words in report.host_reads[0].reason
