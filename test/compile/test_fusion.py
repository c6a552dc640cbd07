"""Under plain torch.compile, the pointwise operators fuse and keep their contract."""

import re

import pytest
import torch
from graphs import Recorder, kernels_in, run_with_gradients
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import torchmask as tm
from bench import fusion


def chain(x, mask, other):
    keep = tm.bool_add(tm.bool_mul(mask, other), tm.bool_not(mask))
    y = tm.masked_fill(tm.where(keep, x * 2, 1), mask, x.sum())
    return tm.masked_fill_(y.sin(), other, 3)


def traced_on_cuda(function, *specs):
    """The torchmask operators left in a graph, and its result. Fake tensors need no GPU."""
    with FakeTensorMode():
        inputs = [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda")
            for each in specs
        ]
        graph = make_fx(dispatch_functionalize(function))(*inputs).graph
    graph.eliminate_dead_code()
    result = graph.output_node().args[0].meta["val"]
    return re.findall(r"torchmask\.(\w+)", str(graph)), result


X, MASK = torch.ones(4, 6), torch.ones(4, 6, dtype=torch.bool)
needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@needs_cuda_torch
def test_on_cuda_nothing_is_left_to_stop_fusion():
    assert traced_on_cuda(chain, X, MASK, MASK[0])[0] == []


@needs_cuda_torch
@pytest.mark.filterwarnings("ignore:.*uint8 mask")
@pytest.mark.parametrize(
    ("function", "inputs", "kept"),
    [
        (lambda x: tm.normalize(x, [0], [1]) + 1, [X[None]], "normalize"),
        (tm.where, [MASK.byte(), X, X], "where"),
        (tm.masked_fill, [X.half(), MASK, X[0, 0]], "masked_fill"),
        (tm.where, [MASK, X.to(torch.float8_e5m2), X.to(torch.float8_e5m2)], "where"),
    ],
)
def test_on_cuda_a_check_on_data_or_a_rare_dtype_keeps_the_kernel(function, inputs, kept):
    assert traced_on_cuda(function, *inputs)[0] == [kept]


LAYOUTS = [
    (tm.where, [MASK[:, :1].clone(), X.t().contiguous().t(), X[0]]),
    (tm.where, [MASK.t(), X.t().half(), X[0, 0].double()]),
    (lambda mask: tm.where(mask, 1, 2.5), [MASK.t()]),
    (lambda x, mask: tm.masked_fill(x, mask, 2.7), [X.t().int(), MASK.t()]),
    (lambda x, mask: tm.bool_add(x > 0, mask), [X.t(), MASK[0, :4]]),
    (
        tm.where,
        [MASK[:3, None, :5].clone(), torch.ones(2, 4, 5, 3).permute(0, 3, 1, 2), X[0, :5]],
    ),
]


@needs_cuda_torch
@pytest.mark.parametrize(("function", "inputs"), LAYOUTS)
def test_on_cuda_dtypes_and_strides_are_the_kernels(function, inputs):
    left, result = traced_on_cuda(function, *inputs)
    expected = function(*inputs)
    assert (left, result.dtype, result.stride()) == ([], expected.dtype, expected.stride())


@pytest.mark.parametrize(("function", "inputs"), LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_dtypes_and_strides_are_the_kernels(function, inputs, dynamic):
    inputs = [each.clone() for each in inputs]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(compiled(*inputs), function(*inputs), check_stride=True)


@needs_cuda_torch
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, mask: tm.masked_fill(x.half(), mask, -1e9), "masked_fill: .* overflow"),
        (lambda x, mask: tm.where(mask, x.half(), -1e9), "where: .* overflow"),
        (lambda x, mask: tm.masked_fill_(x.sum(0), mask, 0), "masked_fill_: .* broadcast"),
        (lambda x, mask: tm.masked_fill_(x.sum().expand(4, 6), mask, 0), "share memory"),
        (lambda x, mask: tm.bool_add(x, mask), "bool_add: expected a bool"),
    ],
)
def test_on_cuda_the_errors_remain(function, message):
    with pytest.raises(RuntimeError, match=message):
        traced_on_cuda(function, X, MASK)


def test_a_computed_mask_fuses_like_stock():
    recorder = Recorder()
    inputs = (*torch.randn(2, 4, 6), MASK, MASK)
    compiled = torch.compile(fusion.computed_mask_chain, backend=recorder.backend)
    expected = fusion.computed_mask_chain(fusion.STOCK_OPERATORS, *inputs)
    assert torch.equal(compiled(tm, *inputs), expected)
    assert "torchmask" not in recorder.text


def test_a_chain_is_one_loop_and_any_non_zero_byte_is_true(device):
    def blend(x, mask, other):
        keep = tm.bool_mul(tm.bool_add(mask.flip(0), x > 1), tm.bool_not(other))
        return tm.masked_fill(tm.where(keep, x * 2, -x), mask, 1).sin() + tm.where(other, 1, 0)

    def stock(x, mask, other):
        keep = (mask.flip(0) | (x > 1)) & ~other
        return torch.where(keep, x * 2, -x).masked_fill(mask, 1).sin() + other

    x = torch.randn(70, device=device)
    stored = torch.tensor([0, 0, 0, 1, 2, 4, 255], dtype=torch.uint8, device=device)
    masks = [stored[torch.randint(7, (70,))] for _ in range(2)]
    compiled = torch.compile(blend, fullgraph=True)
    result, code = run_and_get_code(
        run_with_gradients, lambda y: compiled(y, *(each.view(torch.bool) for each in masks)), x
    )
    expected = run_with_gradients(lambda y: stock(y, *(each != 0 for each in masks)), x)
    torch.testing.assert_close(result, expected)
    kernels = kernels_in(code[0])
    assert sum("sin" in each and "mul" in each for each in kernels) == 1, kernels
