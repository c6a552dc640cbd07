"""Under mode="reduce-overhead", a replay sees the new value of an operand that is on the CPU."""

import pytest
import torch
from catalogue import inputs
from support import assert_close
from torch._inductor.cudagraph_trees import get_container

import torchmask as tm

pytestmark = pytest.mark.cuda
ops = torch.ops.torchmask

# `v` is a 0-dim float32 CPU tensor, and `odd` a bool one.
CALLS = {
    "value": lambda x, m, v, odd: tm.masked_fill(x, m, v),
    "value, of another dtype": lambda x, m, v, odd: tm.masked_fill(x.double(), m, v),
    "value, in place": lambda x, m, v, odd: tm.masked_fill_(x.clone(), m, v),
    "self": lambda x, m, v, odd: tm.where(m, v, x),
    "other": lambda x, m, v, odd: tm.where(m, x, v),
    "condition": lambda x, m, v, odd: tm.where(odd, x, -x),
    "mask": lambda x, m, v, odd: tm.masked_fill(x, odd, 0),
    "two of different dtypes": lambda x, m, v, odd: tm.where(odd, x, v),
    "bool": lambda x, m, v, odd: tm.bool_add(m, odd) * x + tm.bool_mul(odd, m),
    "mean and std": lambda x, m, v, odd: tm.normalize(x, v, v),
    "mean": lambda x, m, v, odd: ops.normalize.TensorMean(x, v, [2.0]),
    "std": lambda x, m, v, odd: ops.normalize.TensorStd(x, [1.0], v),
    "std, in place": lambda x, m, v, odd: ops.normalize_.Tensor(x.clone(), v, v),
}


def observe(function, x, mask, value, trains):
    leaf = x.detach().requires_grad_(trains)
    result = function(leaf, mask, value, value % 2 == 1)
    gradients = torch.autograd.grad(result.sum(), leaf) if result.requires_grad else ()
    return [each.detach().cpu() for each in (result, *gradients)]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_a_replay_sees_the_new_value(call, trains):
    compiled = torch.compile(call, mode="reduce-overhead", fullgraph=True)
    for number in range(1, 6):  # warm-up, capture, and replays
        x, _, mask = inputs()
        value = torch.tensor(float(number))
        torch.compiler.cudagraph_mark_step_begin()
        actual = observe(compiled, x.cuda(), mask.cuda(), value, trains)
        assert_close(actual, observe(call, x, mask, value, trains))
    assert get_container(0).tree_manager.new_graph_id().id > 0  # something was captured


@pytest.mark.parametrize("returns", [False, True])
def test_an_input_that_is_written_in_place_sees_it_too(returns):
    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def subtract(x, mean):
        ops.normalize_.TensorMean(x, mean, [1.0])
        return x if returns else None

    x = torch.zeros(1, 1, 1, device="cuda")
    torch._dynamo.mark_static_address(x)
    for number in range(5):
        subtract(x, torch.tensor(float(number)))
        assert x.item() == -sum(range(number + 1))


def test_a_value_that_does_not_fit_is_still_refused():
    compiled = torch.compile(tm.masked_fill, mode="reduce-overhead", fullgraph=True)
    x, mask = torch.zeros(2).half().cuda(), torch.tensor([True, False]).cuda()
    for number in range(4):
        assert compiled(x, mask, torch.tensor(float(number))).tolist() == [number, 0]
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(x, mask, torch.tensor(1e9))
