"""What torch.compile runs, torchmask.compile runs too, with the results of eager code."""

import copy
import pickle

import comparison
import pytest
import torch
from masked_code import arguments, assert_like_eager, function_of
from torch import nn
from torch._dynamo.utils import counters

import torchmask

NOT_PROVED = [
    "return x[m],",
    "return x[m].squeeze().sum(0),",
    "return (x[m] + y[k & False | m.flip(0)]).sum(),",
    "return (x[m] * y[:3]).sum(),",  # one selected row broadcasts
    "s = x[m]; t = (s * w).sum(); y[m] = s * 2; return t,",
    "s = x[m]; return (s.sum() if len(s) > 2 else s.mean()),",
    "return (x[m].sum() if m.any() else y.sum()),",
    "return x[e].prod(), x[e].cumprod(0).sum()",
    "return torch.unique(i[m]).sum(), y.sum()",
    "return F.batch_norm(x[m], None, None, w[0], w[1], True).square().sum(0),",
    "return torch.vmap(lambda column: column[m].sum())(x.t()),",
    "s = y[m, :2]; torch._dynamo.graph_break(); y[m, 1:] = s; return y,",
    "y[m, 1:] = y[m, :2]; return (lambda: x[m])().sum(1),",  # its frame's code holds a slice
]


@pytest.mark.parametrize("body", NOT_PROVED)
def test_what_cannot_be_proved_keeps_its_meaning(body):
    assert_like_eager(body)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("reduction", ["prod(0)", "prod()", "var(0)", "softmax(0)[1:].sum()"])
def test_an_empty_selection_gives_no_gradient_to_what_was_broadcast_over_it(reduction, static):
    assert assert_like_eager(f"return (x[m] + w[0]).{reduction},", counts=(2, 3, 0), static=static)


@pytest.mark.parametrize(
    "body",
    [
        "y.index_select(0, i[m])",
        "y[m].index_select(dim=0, index=i[:1])",
        "y.index_add(0, i[m], y[m])",
        "y.clone().index_copy_(0, i[m], y[m])",
    ],
)
def test_a_negative_index_stays_an_error(body):
    compiled = torchmask.compile(
        eval(f"lambda y, i, m: {body}.sum()"), static=True, backend="aot_eager"
    )
    y, m = torch.ones(3), torch.tensor([True, True, False])
    assert compiled(y, torch.tensor([0, 1, -1]), m) > 0
    with pytest.raises(RuntimeError, match="an index is negative"):
        compiled(y, torch.tensor([-1, 1, 0]), m)


def test_sizes_that_no_count_can_satisfy_are_refused():
    body = "d = x.index_put((m,), torch.cat([x[m], y[m]])); x[m] = x[m] * w[:2]; return d,"
    compiled = torchmask.compile(function_of(body), static=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"torchmask.compile\(static=True\)"):
        compiled(*arguments(2, trains=True))


def test_a_rewrite_takes_no_frame_further_than_torch_compile_gets():
    def step(x, y, m, e):
        rows = y[m]
        x[e] = rows.norm(dim=1)  # torch.compile gives up here, and never traces the backward
        rows[:, 0] = 1.0  # which this write spoils
        return torch.vmap(lambda column: column[m].sum())(y.t())

    y = torch.randn(5, 3, requires_grad=True)
    masks = torch.arange(5) < 2, torch.arange(15).view(5, 3) < 2
    ours, expected = y.clone(), y.clone()
    result = torchmask.compile(step, backend="aot_eager")(ours, y, *masks)
    torch.testing.assert_close((result, ours), (step(expected, y, *masks), expected))


def test_a_write_that_spoils_backward_is_refused_only_by_static():
    def step(x, m):
        kept = x[m]
        m.logical_not_()
        return kept.sum() + kept.exp().sum()

    x, m = torch.randn(5, requires_grad=True), torch.arange(5) < 2
    result = torchmask.compile(step, backend="aot_eager")(x, m.clone())
    torch.testing.assert_close(result, step(x, m.clone()))
    with pytest.raises(RuntimeError, match=r"(?s)static=True.*backward needs is written in place"):
        torchmask.compile(step, backend="aot_eager", static=True)(x, m)


def test_one_refused_selection_leaves_the_others_padded():
    def step(x, m):
        loss = x[m].abs().mean()
        return loss, x[x > 0]

    report = torchmask.explain(step, backend="aot_eager")(torch.randn(6), torch.arange(6) < 3)
    first = step.__code__.co_firstlineno
    assert [each.line - first for each in report.rewritten] == [1]
    assert [each.line - first for each in report.remaining] == [2]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "body",
    [
        "s = x[m & k].sin().sum(); k.logical_not_(); return s,",
        "s = x[m].amax(), (x[e] ** 2).mean(); x.mul_(-2); return s",
        "y[m] = x[m] + 1; return y.flip(0) + y, y.t()[1:] * 2",
    ],
)
def test_a_later_write_changes_nothing_before_it(body, backend):
    assert_like_eager(body, counts=(3, 2, "all"), backend=backend)


def test_a_selection_under_vmap_is_refused():
    function = function_of("return torch.vmap(lambda t: t[m].sin().sum())(y.t())")
    with pytest.raises(RuntimeError, match=r"static=True\):"):
        torchmask.compile(function, backend="aot_eager", static=True)(*arguments())


def test_a_checkpoint_that_reads_a_written_input():
    body = (
        "s = x[m]; d = y - s.sum(0); y.t()[:, m] = d[m].t(); "
        "return checkpoint(lambda t: t[m].exp().sum(), d, use_reentrant=False), F.mse_loss(s, s), d"
    )
    assert assert_like_eager(body, static=True)


def test_a_write_to_an_expanded_selection():
    body = "s = x[e][:, None].expand(-1, 3); s[1:] *= 2; return s.max(1).values.var(),"
    calls = [arguments(count, trains=True) for count in (2, 1)]
    comparison.verdict_on(function_of(body), calls, backend="aot_eager", capacity=1.0)


@pytest.mark.parametrize("loss", ["x[x > limit].sum()", "(x[x > limit] * 3).mean()"])
def test_a_mask_is_not_computed_again_from_what_was_updated_since(loss):
    def gradient(compiler):
        x, limit = torch.arange(4.0, requires_grad=True), torch.tensor(0.5)
        result = compiler(eval(f"lambda x, limit: {loss}"))(x, limit)
        limit.add_(2)
        return torch.autograd.grad(result, x)

    torch.testing.assert_close(gradient(torchmask.compile), gradient(lambda function: function))


def test_random_numbers_are_those_of_eager_code():
    function, inputs = function_of("return F.dropout(x[m], 0.5).sum(0)"), arguments()
    results = []
    for each in (function, torchmask.compile(function, backend="aot_eager")):
        each(*inputs)
        torch.manual_seed(1)
        results.append(each(*inputs))
    torch.testing.assert_close(*results)


def test_a_narrower_dtype_applies_after_the_sum():
    mean = torchmask.compile(lambda x, m: x[m].mean(dtype=torch.float16), backend="aot_eager")
    assert mean(torch.tensor([1e5, 1, -9e4]), torch.tensor([True, False, True])) == 5000


def test_a_count_is_not_rounded_to_a_half_type():
    x = torch.full((80_000,), 0.5, dtype=torch.float16)
    mean = torchmask.compile(lambda x: (x[x > 0] * 2).mean(), backend="aot_eager", static=True)
    assert mean(x) == 1


def test_dynamic_shapes_compile_once():
    function = function_of("y[m] = x[m] * 2; return (x[e] - y[e]).square().mean(),")
    verifier = torchmask.verify(function, backend="aot_eager", dynamic=True)
    counters.clear()
    for rows in (5, 8, 11):
        verifier(*arguments(4, rows=rows, trains=True))
    assert counters["stats"]["unique_graphs"] == 1


def test_a_checkpoint():
    body = "return checkpoint(lambda t: (t[m].exp() * y[m]).mean(), x, use_reentrant=False),"
    assert assert_like_eager(body)


class Head(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x[mask]).float().square().mean()


def head_and_batch():
    return Head(4, 3), torch.randn(6, 4), torch.arange(6) % 3 > 0


def loss_and_gradients(module, *inputs):
    loss = module(*inputs)
    return loss, torch.autograd.grad(loss, list(module.parameters()))


def test_autocast():
    head, *inputs = head_and_batch()
    with torch.autocast("cpu", torch.bfloat16):
        assert torchmask.explain(head, backend="aot_eager")(*inputs).static
        ours = loss_and_gradients(torchmask.compile(head, backend="aot_eager"), *inputs)
        torch.testing.assert_close(ours, loss_and_gradients(head, *inputs), rtol=0.01, atol=0.01)


def _in_ddp(model, static):
    """With static=True the model is compiled first, and then wrapped."""
    wrap = nn.parallel.DistributedDataParallel
    if static:
        return wrap(torchmask.compile(model, backend="aot_eager", static=True), bucket_cap_mb=1)
    return torchmask.compile(wrap(model, bucket_cap_mb=1), backend="aot_eager")


@pytest.mark.parametrize("static", [False, True])
def test_distributed_data_parallel(tmp_path, static):
    class Deep(nn.Sequential):
        def forward(self, x, mask):
            return super().forward(x[mask]).square().mean()

    model = Deep(*(nn.Linear(600, 600) for _ in range(3)))
    inputs = torch.randn(6, 600), torch.arange(6) % 3 > 0
    expected = loss_and_gradients(model, *inputs)
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    try:  # buckets so small that dynamo splits the graph at each layer
        loss = _in_ddp(model, static)(*inputs)
        loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close((loss, [each.grad for each in model.parameters()]), expected)


@pytest.mark.parametrize("options", [{}, {"static": True}, {"disable": True}])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_compiled_module_has_its_own_weights(duplicate, options):
    head, *inputs = head_and_batch()
    twin = duplicate(torchmask.compile(head, backend="aot_eager", **options))
    nn.init.zeros_(twin.weight)
    torch.testing.assert_close(twin(*inputs), head.bias.square().mean())


def test_compiling_twice():
    head, *inputs = head_and_batch()
    twice = torchmask.compile(torchmask.compile(head, backend="eager"), backend="aot_eager")
    loss = twice(*inputs)
    ours = loss, torch.autograd.grad(loss, list(head.parameters()))
    torch.testing.assert_close(ours, loss_and_gradients(head, *inputs))


def test_the_eager_backend_keeps_double_backward():
    x, _, _, _, m, _, _ = arguments()
    compiled = torchmask.compile(lambda x: (x[m] ** 3).sum() + x[m].mean(), backend="eager")
    assert torch.autograd.gradgradcheck(compiled, x.requires_grad_())


def test_plain_torch_compile_is_left_as_it_was():
    function = function_of("return (x[m] * 2).sum()")
    torchmask.compile(function, backend="aot_eager")(*arguments())
    counters.clear()
    torch.compile(function, backend="aot_eager")(*arguments())
    assert counters["graph_break"]
