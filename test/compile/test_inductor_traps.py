"""Arguments and aliasing on which compiled custom operators go wrong where stock ones do not."""

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code

import torchmask

MASK = torch.tensor([[[True, False], [False, True]]])

# Each writes to a [1, 2, 2] tensor: ours, and then stock.
WRITES = [
    (
        lambda y: torchmask.masked_scatter_(y, MASK, y.new_ones(2)),
        lambda y: y.masked_scatter_(MASK, y.new_ones(2)),
    ),
    (
        lambda y: torchmask.unpack_(y, MASK, y.new_ones(2), accumulate=True),
        lambda y: y.add_(MASK.to(y.dtype)),
    ),
    (
        lambda y: torchmask.masked_fill_(y, MASK, torch.tensor(9, dtype=torch.int8)),
        lambda y: y.masked_fill_(MASK, 9),
    ),
    (lambda y: torchmask.normalize_(y, [1.0], [2.0]), lambda y: y.sub_(1).div_(2)),
]
OURS, STOCK = zip(*WRITES, strict=True)


def on_copies(writes, x):
    copies = [lambda: x[1].clone(), lambda: x[:, :, 1].permute(1, 0, 2) * 1]
    return [write(copy()) for write in writes for copy in copies]


def test_writing_to_a_copy_of_a_view():
    x = torch.arange(8.0).view(2, 1, 2, 2)
    actual = torch.compile(on_copies, fullgraph=True)(OURS, x)
    assert x.flatten().tolist() == list(range(8))
    torch.testing.assert_close(actual, on_copies(STOCK, x), rtol=0, atol=0)


def test_rewritten_assignment_to_a_copy_of_a_view():
    def assign(x, mask, rows):
        y = x[1].clone()
        y[mask] = rows
        return y

    x, mask = torch.arange(8.0).view(2, 4), torch.tensor([True, True, False, False])
    assert torchmask.compile(assign)(x, mask, torch.zeros(2)).tolist() == [0, 0, 6, 7]


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_writing_to_complex_tensors_and_their_views():
    def write_all(writes, z):
        results = []
        for write in writes[:3]:
            for view in (lambda y: y, lambda y: y.imag):
                results.append(z * 2)
                write(view(results[-1]))
        return results

    z = torch.randn(1, 2, 2, dtype=torch.complex64)
    actual = torch.compile(write_all, fullgraph=True)(OURS, z)
    torch.testing.assert_close(actual, write_all(STOCK, z), rtol=0, atol=0)


def test_writing_to_a_view_of_an_input_of_changing_size():
    def write(scatter_, x):
        part = x[None, :, :, 1:]
        scatter_(part, part > 0.5, torch.ones(200))
        return x * 2

    compiled = torch.compile(write, fullgraph=True)
    for length in (4, 6):
        x = torch.rand(3, length, 5, requires_grad=True)
        ours, stock = x.clone(), x.clone()
        actual = compiled(torchmask.masked_scatter_, ours), ours
        torch.testing.assert_close(actual, (write(torch.Tensor.masked_scatter_, stock), stock))


def test_a_whole_input_is_written_without_a_copy():
    def update(cache, mask, rows):
        torchmask.unpack_(cache, mask, rows)

    storage = torch.zeros(2, 3, 2)
    mask = torch.tensor([False, True, False])
    _, code = run_and_get_code(torch.compile(update), storage[1], mask, torch.ones(1, 2))
    assert storage.flatten().nonzero().flatten().tolist() == [8, 9]
    assert "torchmask._unpack_" in code[0] and "cpp_fused" not in code[0]


def test_arguments_that_become_symbolic():
    def run(x, mask, dim):
        return (
            torchmask.masked_sum(x, mask, dim),
            torchmask.bool_any(mask, dim),
            torchmask.masked_fill(mask, mask, x.shape[0] > 3),
        )

    compiled = torch.compile(run, dynamic=True, fullgraph=True)
    for rows, dim in ((3, 1), (5, 0)):
        x, mask = torch.randn(rows, 4), torch.rand(rows, 4) < 0.5
        expected = (x * mask).sum(dim), mask.any(dim), mask & (rows > 3)
        torch.testing.assert_close(compiled(x, mask, dim), expected)


def test_a_fill_that_follows_the_size_compiles_once():
    compiled = torch.compile(
        lambda mask: torchmask.mask_indices(mask, 2, fill=mask.numel())[0], dynamic=True
    )
    assert compiled(torch.arange(5) == 1).tolist() == [1, 5]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.arange(9) == 3).tolist() == [3, 9]


def test_a_stride_that_depends_on_data():
    def run(select, invert, mask):
        return invert(torch.stack([select(mask, mask)] * 2).t())

    mask = torch.arange(20) % 3 == 0
    actual = torch.compile(run, fullgraph=True)(torchmask.masked_select, torchmask.bool_not, mask)
    expected = run(torch.masked_select, torch.logical_not, mask)
    torch.testing.assert_close(actual, expected, check_stride=True)


@pytest.mark.parametrize("prepare", [lambda function: function, torch.compile])
def test_numpy_operands(prepare):
    def run(x, mask):
        return (
            torchmask.masked_fill(x, mask, -np.sqrt(4.0)),
            torchmask.where(mask, np.int64(3), x),
            torchmask.normalize(x, np.array([0.5]), np.float32(2)),
        )

    x = torch.randn(1, 2, 2)
    expected = x.masked_fill(MASK, -2), torch.where(MASK, 3, x), (x - 0.5) / 2
    torch.testing.assert_close(prepare(run)(x, MASK), expected, rtol=0, atol=0)


def test_numpy_options():
    x, mask = torch.tensor([1.0, 2.0]), torch.tensor([False, True])
    assert torchmask.pack(x, mask, np.int64(2), fill=np.float32(7))[0].tolist() == [2, 7]
    assert torchmask.masked_sum(x, mask & ~mask, np.int64(0), empty=np.float32(3)) == 3


def test_a_cloned_mask_that_only_backward_reads_again():
    def step(x, m, e):
        x, m, e = x * 1, m.clone(), e.clone()
        x[m] = x[m] * 2
        return x[e].mean()

    x, gradients = torch.randn(5, 3, requires_grad=True), []
    for function in (torchmask.compile(step, static=True), step):
        m, e = torch.arange(5) < 3, torch.arange(15).view(5, 3) % 2 == 0
        loss = function(x, m, e)
        m.logical_not_()
        gradients += torch.autograd.grad(loss, x)
    torch.testing.assert_close(*gradients)


def test_an_input_that_is_a_negated_view_keeps_its_sign():
    def step(x, m):
        return x[m].exp().sum()

    x, m = torch.tensor([1 + 1j, 2 + 2j, 3 + 3j]).conj().imag, torch.tensor([True, False, True])
    compiled = torchmask.compile(step)
    for each in (x.resolve_neg(), x):
        torch.testing.assert_close(compiled(each, m), step(each, m))
    with pytest.raises(RuntimeError, match="resolve_neg"):
        torchmask.compile(lambda x, m: step(x, m), static=True)(x, m)
