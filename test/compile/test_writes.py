"""Under inductor, a write to an input of the graph is ordered and aliased as in eager code."""

import pytest
import torch
from catalogue import WRITERS, each_case, inputs
from support import assert_close, outputs
from torch._inductor.utils import run_and_get_code

import torchmask

# Each gets a tensor and a function that writes to whatever it is given.
PROGRAMS = {
    "alone": lambda x, write: [write(x)][:0],
    "returned": lambda x, write: write(x),
    "clone before": lambda x, write: (x.clone(), write(x))[:1],
    "clone after": lambda x, write: write(x).clone(),
    "copy that is optimised away": lambda x, write: write(x) * 1,
    "clone of a view after": lambda x, write: write(x)[1].clone(),
    "view of a clone after": lambda x, write: write(x).clone().mT,
    "view before": lambda x, write: (x.mT, write(x))[0],
    "view before, read after": lambda x, write: (x[1], write(x))[0] + 1,
    "read before": lambda x, write: (x.flip(1) * 2, write(x))[0],
    "read before and after": lambda x, write: x.flip(2).sin() + write(x).flip(1),
    "clone before, read after": lambda x, write: x.clone() - write(x),
    "sum after": lambda x, write: write(x).sum(1),
    "write before": lambda x, write: write(x.mul_(2)).sum(),
    "write after": lambda x, write: write(x).mul_(2).sum(),
    "mirrored write after": lambda x, write: write(x).add_(x.flip(1)).sum(),
    "mirrored write before": lambda x, write: write(x.add_(x.flip(1))).sum(),
    "write to a view after": lambda x, write: write(x)[0].copy_(x[2].flip(0)).sum(),
    "write to a clone after": lambda x, write: (
        write(x).clone().index_fill_(0, x.new_zeros(1).long(), 9)
    ),
    "twice": lambda x, write: (write(x).clone(), write(x).clone()),
    "to a clone": lambda x, write: write(x.clone()),
    "to a clone, copied back": lambda x, write: (y := write(x.clone()), x.copy_(y))[0],
    "to a view": lambda x, write: write(x.view(x.shape)).clone(),
}


def observe(function, device, x, y, mask):
    """The results and the written inputs; then the results again, once those are overwritten."""
    targets = [x.to(device, copy=True) for _ in PROGRAMS]
    results = function(targets, y.to(device), mask.to(device))
    seen = {}
    for name, target, result in zip(PROGRAMS, targets, results, strict=True):
        seen[name] = [each.clone() for each in (target, *result)]
        target.fill_(-7)
        seen[name] += result
    return seen


@each_case(WRITERS)
def test_reads_views_clones_and_writes_around_a_write(device, case):
    def all_programs(write):
        return lambda targets, y, mask: [
            outputs(program(target, lambda x: write(x, y, mask)))
            for program, target in zip(PROGRAMS.values(), targets, strict=True)
        ]

    arguments = inputs(4, 16)
    stock = all_programs(lambda x, y, mask: x.copy_(case.stock(x, y, mask)))
    compiled = torch.compile(all_programs(case.ours), fullgraph=True)
    assert_close(observe(compiled, device, *arguments), observe(stock, "cpu", *arguments))


def test_a_rewritten_scatter_and_a_mirrored_write():
    def step(x, mask, source):
        x.masked_scatter_(mask, source)
        x.add_(x.flip(0))

    x = torch.arange(4.0)[:, None].repeat(1, 8)
    torchmask.compile(step)(x, (torch.arange(4) == 0)[:, None], torch.full((8,), 10.0))
    assert x.t().tolist() == [[13, 3, 3, 13]] * 8


def test_two_caches_are_written_without_a_copy_and_then_read():
    def attend(keys, values, mask, rows):
        torchmask.unpack_(keys, mask, rows)
        torchmask.unpack_(values, mask, rows)
        return keys @ values.t()

    keys, values = torch.zeros(3, 2), torch.ones(3, 2)
    mask, rows = torch.tensor([False, True, False]), torch.tensor([[2.0, 3.0]])
    result, code = run_and_get_code(torch.compile(attend), keys, values, mask, rows)
    assert result.tolist() == [[0, 0, 0], [5, 13, 5], [0, 0, 0]]
    assert keys[1].tolist() == values[1].tolist() == [2, 3]
    assert code[0].count("torchmask._unpack_.default(") == 2 and "cpp_fused" not in code[0]


def test_inputs_that_are_written_from_each_other():
    def swap(a, b, mask):
        old = a.clone()
        torchmask.masked_scatter_(a, mask, b)
        torchmask.masked_scatter_(b, mask, old)
        mask.logical_not_()

    a, b, mask = torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 5, 6]), torch.tensor([0, 1, 1]) > 0
    torch.compile(swap, fullgraph=True)(a, b, mask)
    assert (a.tolist(), b.tolist(), mask.tolist()) == ([1, 4, 5], [4, 1, 2], [True, False, False])


def test_a_layout_whose_dimensions_interleave():
    def step(x, mask):
        return torchmask.masked_scatter_(x, mask, x.new_ones(6)).clone()

    memory = torch.zeros(8)
    kept = torch.compile(step)(memory.as_strided((3, 2), (2, 3)), torch.tensor([True, False]))
    assert memory.tolist() == [1, 0, 1, 0, 1, 0, 0, 0]
    memory.zero_()
    assert kept.tolist() == [[1, 0]] * 3


@pytest.mark.parametrize(
    ("self", "message"),
    [(torch.zeros(3).unfold(0, 2, 1), "share memory"), (torch.zeros(2), "does not broadcast")],
)
def test_the_errors_of_a_write_remain(self, message):
    compiled = torch.compile(torchmask.masked_scatter_, backend="aot_eager")
    with pytest.raises(RuntimeError, match=message):
        compiled(self, torch.ones(2, 2, dtype=torch.bool), torch.ones(4))
