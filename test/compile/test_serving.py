"""A selection that is not padded runs on torchmask's kernels, and is otherwise stock PyTorch's."""

import functools
import math
import threading

import pytest
import torch
from support import assert_close, assert_equal, python
from torch.utils.checkpoint import checkpoint

import torchmask

ROWS = 6000
COMPILERS = {
    "default": functools.partial(torchmask.compile, backend="aot_eager"),
    "one graph": functools.partial(torchmask.compile, backend="aot_eager", fullgraph=True),
    "no padding": functools.partial(torchmask.compile, backend="eager"),
    "inductor": torchmask.compile,
    "inductor, one graph": functools.partial(torchmask.compile, fullgraph=True),
    "by name": functools.partial(torch.compile, backend="torchmask"),
}


def costly(x, m):
    return x[m].lgamma().sum()


def written(x, m):
    y = x * 2
    y[m] = x[m].lgamma()
    return y.square().sum()


def in_a_loop(x, m):
    total = 0
    for power in (1, 2):
        total = total + costly(x**power, m)
    return total


def after_another_break(x, m):
    for _ in range(2):
        torch._dynamo.graph_break()
    return x[m].sum()


def in_a_try(x, m):
    try:
        return x[m].sum()
    except IndexError:
        return x.sum()


PROGRAMS = {
    "rows": costly,
    "masked_select": lambda x, m: x.masked_select(m[:, None]).lgamma().sum(),
    "one column": lambda x, m: x[m, 1].lgamma().sum() + x[m, :].lgamma().sum(),
    "positions": lambda x, m: x[torch.where(m)[0]].lgamma().sum(),
    "written": written,
    "in a loop": in_a_loop,
    "after another break": after_another_break,
    "in a try": in_a_try,
}


def arguments(share=0.3, device="cpu"):
    x = torch.rand(ROWS, 4, device=device) + 0.5
    return x.requires_grad_(), torch.rand(ROWS, device=device) < share


def step(function, x, m):
    loss = function(x, m)
    return loss, *torch.autograd.grad(loss, x)


def kernels_of(function, *given):
    """The names of ours, and of the searches for a mask's positions that PyTorch did itself."""
    with torch.profiler.profile() as profile:
        function(*given)

    def is_served(event):
        return any("torchmask" in each.name or is_served(each) for each in event.cpu_children)

    searches = [x for x in profile.events() if x.name in ("aten::nonzero", "aten::masked_select")]
    ours = {each.name for each in profile.events() if each.name.startswith("torchmask::")}
    return ours, [each.name for each in searches if not is_served(each)]


def assert_served(compiled, function, given):
    for _ in range(2):  # the call that compiles, and a later one
        assert_close(step(compiled, *given), step(function, *given), rtol=1e-4, atol=1e-4)
    ours, left_to_stock = kernels_of(step, compiled, *given)
    assert ours and not left_to_stock


def test_the_measurement_sees_stock_kernels():
    ours, left_to_stock = kernels_of(step, costly, *arguments())
    assert not ours and len(left_to_stock) == 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_spelling_forward_and_backward(name):
    assert_served(COMPILERS["default"](PROGRAMS[name]), PROGRAMS[name], arguments())


@pytest.mark.parametrize("function", [costly, written])
@pytest.mark.parametrize("how", list(COMPILERS)[1:])
def test_each_way_to_compile(how, function):
    assert_served(COMPILERS[how](function), function, arguments())


@pytest.mark.cuda
def test_on_cuda():
    compiled = COMPILERS["default"](lambda x, m: x[m])
    given = arguments(device="cuda")
    assert_served(lambda x, m: compiled(x, m).sum(), lambda x, m: x[m].sum(), given)


@pytest.mark.parametrize("share", [0, 1])
def test_none_and_all(share):
    given = arguments(share)
    for function in PROGRAMS.values():
        compiled = COMPILERS["default"](function)
        assert_close(step(compiled, *given), step(function, *given), rtol=1e-4, atol=1e-4)


def test_a_mask_of_columns_finds_its_positions_through_us():
    x, m = arguments()
    compiled = COMPILERS["default"](lambda x, m: x.t()[:, m].lgamma())
    assert_close(compiled(x, m), x.t()[:, m].lgamma())
    assert kernels_of(compiled, x, m)[1] == []


@pytest.mark.parametrize("shape", [(70,), (10, 49), (3, 1, 98, 5), (700, 300)])
@pytest.mark.parametrize("count", [0, 1, 2, 40, math.inf])
def test_positions_are_laid_out_as_stocks(shape, count):
    m = (torch.randperm(math.prod(shape)) < count).view(shape).transpose(0, -1)
    compiled = COMPILERS["default"](lambda m: m.nonzero())
    found, expected = compiled(m), m.nonzero()
    assert_equal(found, expected)
    assert found.stride() == expected.stride() and found._base is None
    assert kernels_of(compiled, m)[1] == []


def test_a_second_wrapper_that_traces_nothing():
    module = torch.nn.Module()
    module.forward = costly
    for make in (lambda: costly, lambda: functools.partial(costly), lambda: module):
        for _ in range(2):
            assert_served(COMPILERS["default"](make()), costly, arguments())


def test_an_error_is_stocks_and_leaves_no_block_open():
    def wrong(x, m):
        return x[m].lgamma().sum() + x[m[1:]].sum()

    given = arguments()
    for function in (wrong, COMPILERS["default"](wrong)):
        with pytest.raises(IndexError, match="does not match the shape of the indexed tensor"):
            function(*given)
    assert not kernels_of(costly, *given)[0]


def test_a_backward_that_is_served_leaves_no_block_open():
    given = arguments()
    step(COMPILERS["one graph"](costly), *given)
    assert not kernels_of(costly, *given)[0]


def test_other_threads_are_not_served():
    seen = []

    @torch.compiler.disable
    def elsewhere(*given):
        thread = threading.Thread(target=lambda: seen.append(given[0][given[1]].grad_fn.name()))
        thread.start()
        thread.join()
        seen.append(given[0][given[1]].grad_fn.name())

    COMPILERS["default"](lambda x, m: (costly(x, m), elsewhere(x, m)))(*arguments())
    assert seen == ["IndexBackward0", "torchmask::packBackward"]


def test_the_users_own_block_keeps_its_counts():
    compiled, given = COMPILERS["default"](costly), arguments()
    with torchmask.accelerate() as report:
        compiled(*given)
        compiled(*given)
    assert report.served == {"x[mask]": 2}


@pytest.mark.parametrize("name", ["rows", "masked_select", "written"])
def test_a_checkpoint_runs_again_outside_the_call(name):
    def saving(x, m):
        return checkpoint(PROGRAMS[name], x, m, use_reentrant=False)

    given = arguments()
    compiled = COMPILERS["default"](saving)
    for _ in range(2):
        assert_close(step(compiled, *given), step(saving, *given), rtol=1e-4, atol=1e-4)


def test_compiled_autograd_traces_the_hook():
    x, m = arguments()
    expected = step(costly, x, m)[1]
    loss = COMPILERS["one graph"](lambda x, m: costly(x, m) * 1)(x, m)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_close(x.grad, expected, rtol=1e-4, atol=1e-4)


def test_code_that_leaves_no_selection_to_stock_gets_no_hook_and_no_kernels():
    code = """
import torch, torchmask
from torchmask._compat.dynamo import call_hooks

def broken(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return torch.where(y > 0, y, x[torch.arange(4)])

def is_intercepted():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::index.Tensor", "BackendSelect")

def hooks():
    return sorted(len(each.enter_exit_hooks) for each in call_hooks._by_context)

plain = [torchmask.compile(f, backend="aot_eager") for f in (broken, lambda x: x[x > 0].sum())]
unpadded = torchmask.compile(lambda x: x[x > 0], backend="aot_eager")
few = hooks()[0]
[each(torch.ones(4)) for each in plain]
assert not is_intercepted() and hooks() == [few] * 3
unpadded(torch.ones(4))
assert is_intercepted() and hooks() == [few, few, few + 1]
"""
    done = python("-W", "error::RuntimeWarning", "-c", code)
    assert done.returncode == 0, done.stderr


def test_a_dynamo_without_the_hooks_costs_only_speed():
    code = """
import pytest, torch, torchmask
from torchmask._compat.dynamo import call_hooks
call_hooks._Entry.hook_each_context = lambda self: self.renamed
x = torch.arange(4.0)
with pytest.warns(RuntimeWarning, match="turned off its kernels for the selections"):
    assert torchmask.compile(lambda x: x[x > 1], backend="aot_eager")(x).tolist() == [2, 3]
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
