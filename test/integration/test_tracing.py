"""Under torch.jit.trace and torch.fx.symbolic_trace, every argument follows the inputs."""

import functools
import io
import pickle

import numpy as np
import pytest
import torch
from catalogue import MEAN, STD, WRITERS, each_case, inputs
from support import assert_close, outputs, with_torchscript
from torch.fx.experimental.proxy_tensor import make_fx

import torchmask as tm

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


def with_jit(function):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, inputs(4, 5)), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def with_fx(function):
    traced = torch.fx.symbolic_trace(lambda x, y, m: function(x, y, m))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return pickle.loads(pickle.dumps(traced))


def assert_follows(trace, ours, stock):
    def observe(function):
        leaves = x.clone().requires_grad_(), y.clone().requires_grad_()
        results = outputs(function(*leaves, mask))
        loss = results[0].square().sum() + sum(each.sum() for each in leaves)
        return results, torch.autograd.grad(loss, leaves)

    traced = trace(ours)
    for _ in range(3):  # TorchScript optimises a function after its first calls
        x, y, mask = inputs(6, 7)
        assert_close(observe(traced), observe(stock), rtol=1e-4, atol=1e-4)


TRACERS = pytest.mark.parametrize(
    "trace", [pytest.param(with_jit, marks=with_torchscript), with_fx]
)


@TRACERS
def test_the_vocabulary_head(trace):
    def stock(x, y, m):
        return torch.nn.functional.cross_entropy((x @ y[0].t()).mT, m[..., 0].long())

    assert_follows(trace, lambda x, y, m: tm.linear_cross_entropy(x, y[0], m[..., 0].long()), stock)


@TRACERS
@each_case()
def test_every_operator(trace, case):
    assert_follows(trace, case.ours, case.stock)


def fill_in_place(x, y, m):
    x = x.clone()
    tm.masked_fill_(x, m, y.sum())
    tm.normalize_(x, y[:, 0, 0], [2.0])
    return x


# Eager calls are the oracle here: the other tests hold them against stock PyTorch.
ARGUMENTS = {
    "size": lambda x, y, m: tm.pack(x, m, m.size(2), check="none"),
    "fill": lambda x, y, m: tm.pack(x, m, 200, fill=m.size(1)),
    "size, with a float fill": lambda x, y, m: tm.pack(x, m, m.numel(), fill=-np.inf)[0].exp(),
    "index fill": lambda x, y, m: tm.mask_indices(m, m.numel() + 1, fill=m.numel()),
    "empty": lambda x, y, m: tm.masked_mean(x, m & ~m, [0, 1], True, empty=x.size(1)),
    "dim": lambda x, y, m: (tm.masked_sum(x, m, x.size(1) // 3), tm.bool_sum(m, [m.size(1) // 3])),
    "value": lambda x, y, m: tm.masked_fill(x, m, x.size(1)),
    "branches": lambda x, y, m: tm.where(m, x.size(1), y) + tm.where(m, 0.5, x.size(2)),
    "a NumPy branch": lambda x, y, m: tm.where(m, np.float32(2), x),
    "scale": lambda x, y, m: tm.normalize(x, MEAN, STD, scale=1 / x.size(1), dtype=torch.float64),
    "a size as std": lambda x, y, m: tm.normalize(x, x.size(1), [x.size(2)]),
    "tensors in a list": lambda x, y, m: tm.normalize(x, [y.mean(), 0.5, y.amax()], [y.std()]),
    "a constant image": lambda x, y, m: tm.normalize(torch.ones(3, 2, 2), y[:, 0, 0], [x.std()]),
    "NumPy statistics": lambda x, y, m: tm.normalize(x, np.array(MEAN), np.float32(2)),
    "unused results of writes": fill_in_place,
}


@TRACERS
@pytest.mark.parametrize("call", ARGUMENTS.values(), ids=list(ARGUMENTS))
def test_traced_sizes_and_tensors_as_arguments(trace, call):
    assert_follows(trace, call, call)


@with_torchscript
def test_a_traced_size_has_the_right_value():
    traced = torch.jit.trace(lambda m: tm.mask_indices(m, m.size(0))[0], torch.arange(3) == 1)
    assert traced(torch.tensor([True, False, False, True])).tolist() == [0, 3, -1, -1]


def test_a_statistic_in_a_list_gets_its_gradient():
    mean = torch.tensor(1.0, requires_grad=True)
    tm.normalize(torch.ones(2, 1, 3), [mean, 0.0], [2.0]).sum().backward()
    assert mean.grad.item() == -1.5


@pytest.mark.parametrize(
    "trace",
    [
        torch.fx.symbolic_trace,
        pytest.param(lambda x: torch.jit.trace(x, torch.ones(3, 2, 2)), marks=with_torchscript),
    ],
)
def test_the_module(trace):
    module, x = torch.nn.Sequential(tm.Normalize(MEAN, STD, scale=0.5)), torch.rand(3, 4, 5)
    mean, std = torch.tensor([MEAN, STD]).view(2, 3, 1, 1)
    assert_close(trace(module)(x), (x * 0.5 - mean) / std)


@each_case()
def test_functionalize(case):
    arguments = inputs()
    assert_close(torch.func.functionalize(case.ours)(*arguments), case.stock(*arguments))


@each_case(WRITERS)
def test_functionalize_leaves_no_write_under_a_gradient(case):
    def loss(call, x, y, m):
        return call(x * 1, y, m).square().sum()

    arguments = inputs()
    gradient = torch.func.functionalize(torch.func.grad(functools.partial(loss, case.ours)))
    assert_close(gradient(*arguments), torch.func.grad(loss, 1)(case.stock, *arguments))
    graph = make_fx(torch.func.functionalize(functools.partial(loss, case.ours)))(*arguments).graph
    assert not [n for n in graph.nodes if n.op == "call_function" and n.target._schema.is_mutable]
