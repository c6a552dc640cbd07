"""What torch makes on the CPU from a constant or a count must not cost the CUDA graph."""

import pytest
import torch
from cuda_graphs import assert_replays, observe
from support import assert_close

import torchmask
from bench.measure import capture

pytestmark = pytest.mark.cuda


def assigned(x, m, labels):
    s, y = x[m], x.clone()
    s[1:] = 0.5
    s[:, 0] = 1.5
    s[0, 1] = 2.5
    s[s[:, 2] < 0, 3] = 3.5
    y[m, 1] = 4.5
    y[labels[m], 2:] = 5.5
    return s.sum(0), y


def floats_from_a_count(x, m, labels):
    s = x[m]
    counts = (
        torch.tensor(len(s)),
        torch.tensor(len(s), device=x.device),
        max(len(s), 1) ** 0.5,
        len(s) * 0.5,
    )
    return [s.sum() / each for each in counts]


def tensors_of_a_count(x, m, labels):
    s = x[m]
    weights = torch.arange(len(s)).to(x) + torch.ones(len(s)).to(x.device)
    return (s[torch.arange(len(s)), labels[m]] * weights).sum()


def a_written_view_of_a_constant(x, m, labels):
    weights = torch.tensor([1.0, 2, 3, 4])
    square = weights.view(2, 2).to(x.device, copy=True)
    square[labels[:1] % 2] = x[:1, :2].float()
    return (x[m] * square.flatten() + weights.to(x.device)).sum(0)


def on_one_side(x, m, labels):
    s = x[m]
    if len(s) > 2:
        s[0] = 2.0
        return s.sum() * (len(s) * 0.5)
    return s.sum()


PROGRAMS = [
    assigned,
    floats_from_a_count,
    tensors_of_a_count,
    a_written_view_of_a_constant,
    on_one_side,
]


def calls():
    return [
        (torch.randn(9, 4).double().requires_grad_(), torch.randperm(9) < n, torch.randint(4, (9,)))
        for n in (4, 1, 9)
    ]


@pytest.mark.parametrize("program", PROGRAMS)
def test_under_reduce_overhead(program):
    assert_replays(program, calls(), tolerance=1e-6)


@pytest.mark.parametrize("program", PROGRAMS)
def test_in_a_capture_of_aot_eager(program):
    first, second, _ = ([each.detach() for each in call] for call in calls())
    held = [each.cuda() for each in first]
    compiled = torchmask.compile(program, static=True, backend="aot_eager")
    graph, results = capture(lambda: compiled(*held))
    for target, source in zip(held, second, strict=True):
        target.copy_(source)
    graph.replay()
    assert_close(results, program(*second))


def test_a_count_is_not_rounded_to_a_half():
    def shares(x, m):
        return x / (len(x[m]) * 1.5), x / torch.tensor(len(x[m]))

    x, m = torch.full((70_000,), 9e3).half(), torch.ones(70_000, dtype=torch.bool)
    compiled = torchmask.compile(shares, static=True, backend="aot_eager")
    expected = [(x.double() / each).half() for each in (105_000, 70_000)]
    assert_close(list(compiled(x.cuda(), m.cuda())), expected)


def test_what_belongs_on_the_cpu_stays_there():
    def step(x, m, on_cpu):
        weights = torch.arange(4.0) + 1
        return (x[m] * weights.to(x.device)).sum(), weights, x * (len(on_cpu[on_cpu > 0]) * 0.5)

    x, m, _ = calls()[0]
    on_cpu = torch.tensor([1, 0, 1])
    compiled = torchmask.compile(step, static=True, backend="aot_eager")
    assert compiled(x.cuda(), m.cuda(), on_cpu)[1].is_cpu
    actual = observe(lambda *given: compiled(*given, on_cpu)[::2], (x, m), "cuda", syncs=True)
    assert_close(actual[0], observe(lambda *given: step(*given, on_cpu)[::2], (x, m), "cpu")[0])


def test_a_moved_constant_keeps_its_meaning():
    def step(x, m):
        one, pinned = torch.tensor(1.0).half(), torch.ones(4, pin_memory=x.is_cuda).to(x.device)
        gap = torch.nextafter(one, one * 2) - one
        return x[m].sum(0) * gap * pinned, torch.frexp(torch.tensor(6.0)).exponent

    x, m, _ = calls()[0]
    total, exponent = torchmask.compile(step, static=True, backend="aot_eager")(x.cuda(), m.cuda())
    assert_close((total, exponent), step(x, m))
    assert exponent.is_cpu
