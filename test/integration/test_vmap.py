"""torch.vmap against a loop over the batch, and torch.func against stock PyTorch."""

import itertools

import pytest
import torch
from catalogue import inputs, select
from torch.utils._pytree import tree_map

import torchmask as tm

BATCH = 3


@pytest.fixture(autouse=True)
def _no_fallback_loop():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def values(*shape, dtype=torch.float32):
    return lambda: (torch.rand(shape) * 8 + 1).to(dtype)


def mask(*shape):
    return lambda: torch.rand(shape) < 0.5


def in_place(op):
    return lambda x, *rest: op(x.clone(), *rest)


X, M, ROWS = values(2, 4, 5), mask(2, 4), values(8, 5)
IMAGE, STATISTIC = values(2, 3, 4, 5), values(3)
# Beyond the catalogue: other ranks, dtypes and empty results.
CASES = {
    "where": (tm.where, mask(4, 1), X, values(5)),
    "where, 0-dim": (tm.where, mask(), values(2, dtype=torch.half), values(dtype=torch.double)),
    "where, number": (lambda m, x: tm.where(m, 1.5, x), mask(5), values(dtype=torch.int32)),
    "where, numbers": (lambda m: tm.where(m, 1, 2), M),
    "masked_fill": (lambda x, m: tm.masked_fill(x, m, 3), values(4), M),
    "masked_fill, tensor": (tm.masked_fill, X, mask(5), values(dtype=torch.double)),
    "masked_fill_": (in_place(lambda x, m: tm.masked_fill_(x, m, 3)), X, mask(5)),
    "masked_fill_, tensor": (in_place(tm.masked_fill_), X, mask(5), values()),
    "masked_scatter": (tm.masked_scatter, values(4, 5), mask(2, 1, 5), values(7, 6)),
    "masked_scatter, 0-dim": (tm.masked_scatter, values(), mask(), values()),
    "masked_scatter_": (in_place(tm.masked_scatter_), X, mask(4, 1), ROWS),
    "pack": (lambda x, m: tm.pack(x, m, 9, fill=-2), X, M),
    "pack, overflow": (lambda x, m: tm.pack(x, m, 3, check="none"), X, M),
    "pack, no room": (lambda x, m: tm.pack(x, m, 0, check="none"), X, M),
    "pack, 0-dim mask": (lambda x, m: tm.pack(x, m, 2), X, mask()),
    "mask_indices": (lambda m: tm.mask_indices(m, 5, fill=-7, check="none"), M),
    "mask_indices, checked": (lambda m: tm.mask_indices(m, 8), M),
    "unpack": (tm.unpack, X, M, ROWS),
    "unpack, short": (lambda x, m, r: tm.unpack(x, m, r, check="none"), X, M, values(3, 5)),
    "unpack_": (in_place(lambda x, m, r: tm.unpack_(x, m, r, accumulate=True)), X, M, ROWS),
    "normalize": (tm.normalize, IMAGE, STATISTIC, values(1, 1, 1)),
    "normalize, lists": (lambda x: tm.normalize(x, [1, 2, 3], [0.3]), IMAGE),
    "normalize, mixed": (lambda x, std: tm.normalize(x, [0.1, 0.2, 0.3], std), IMAGE, values()),
    "normalize, uint8": (
        lambda x, mean: tm.normalize(
            x, mean, [2], scale=1 / 255, dtype=torch.half, memory_format=torch.channels_last
        ),
        values(3, 4, 5, dtype=torch.uint8),
        STATISTIC,
    ),
    "normalize_": (in_place(tm.normalize_), IMAGE, STATISTIC, STATISTIC),
    "bool_add": (tm.bool_add, M, mask(4)),
    "bool_mul": (tm.bool_mul, mask(), M),
    "bool_not": (tm.bool_not, M),
}
for name, dims in itertools.product(
    ["sum", "any", "all", "min", "max"], [(), (-1,), ([0], True), ([],), (None, True)]
):
    op = getattr(tm, f"bool_{name}")
    CASES[f"bool_{name}{dims}"] = (lambda m, op=op, dims=dims: op(m, *dims), M)
for name in ["sum", "mean", "amax", "amin"]:
    op = getattr(tm, f"masked_{name}")
    CASES[f"masked_{name}"] = (op, X, mask(4, 1))
    CASES[f"masked_{name}, dims"] = (
        lambda x, m, op=op: op(x, m, (0, -1), True, empty=4),
        X,
        mask(5),
    )
    CASES[f"masked_{name}, 0-dim"] = (lambda x, m, op=op: op(x, m, 0, empty=4), values(), mask())


for name, case in select(without="syncs").items():
    makers = (lambda: inputs()[0], lambda: inputs()[1], lambda: inputs()[2])
    CASES[f"{name}, from the catalogue"] = (case.ours, *makers)


def loop(function, in_dims):
    def run(*args):
        results = [
            function(
                *(x if d is None else x.select(d, i) for x, d in zip(args, in_dims, strict=True))
            )
            for i in range(BATCH)
        ]
        return tree_map(lambda *each: torch.stack(each), *results)

    return run


def batch_of(make, dim):
    return make() if dim is None else torch.stack([make() for _ in range(BATCH)], dim)


@pytest.mark.parametrize("name", CASES)
def test_vmap_equals_a_loop(device, name):
    function, *makers = CASES[name]
    for in_dims in itertools.product([0, -1, None], repeat=len(makers)):
        if set(in_dims) == {None} or (name.split(",")[0].endswith("_") and in_dims[0] is None):
            continue
        args = [batch_of(make, dim).to(device) for make, dim in zip(makers, in_dims, strict=True)]
        floats = [each.requires_grad_() for each in args if each.is_floating_point()]
        ours, expected = (each(function, in_dims)(*args) for each in (torch.vmap, loop))
        torch.testing.assert_close(ours, expected, equal_nan=True)
        ours, expected = (each[0] if isinstance(each, tuple) else each for each in (ours, expected))
        if expected.requires_grad:
            upstream = torch.randint_like(expected, 4)
            torch.testing.assert_close(
                *(
                    torch.autograd.grad(each, floats, upstream, materialize_grads=True)
                    for each in (ours, expected)
                ),
                rtol=2e-3 if expected.dtype == torch.half else 1e-5,
                atol=1e-4,
            )


@pytest.mark.parametrize("name", CASES)
def test_vmap_nests(name):
    function, *makers = CASES[name]
    args = [batch_of(lambda make=make: batch_of(make, 0), 0) for make in makers]
    in_dims = (0,) * len(args)
    torch.testing.assert_close(
        torch.vmap(torch.vmap(function))(*args),
        loop(loop(function, in_dims), in_dims)(*args),
        equal_nan=True,
    )


MASKS = torch.tensor([[True, False, False], [True, True, True], [True, True, False]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, m: tm.pack(x, m, 2), "pack: mask selects 3"),
        (lambda x, m: tm.pack(x, m, 3, check="exact"), "pack: mask selects 1"),
        (lambda x, m: tm.mask_indices(m, 2), "mask_indices: mask selects 3"),
        (lambda x, m: tm.unpack(x, m, x[:2]), "unpack: mask selects 3"),
        (lambda x, m: tm.masked_scatter(x, m, x[:2]), "masked_scatter: mask selects 3"),
        (lambda x, m: tm.masked_select(x, m), "use pack"),
        (lambda x, m: tm.pack(x, m), "with a size"),
        (lambda x, m: tm.mask_indices(m), "with a size"),
        (lambda x, m: tm.masked_sum(x, m, -2), "out of range"),
        (lambda x, m: tm.masked_fill_(torch.ones(3), m, 0), "self must be batched"),
        (lambda x, m: tm.masked_fill_(x[:1], m, 0), "cannot grow"),
    ],
)
def test_vmap_keeps_the_errors(function, message):
    with pytest.raises(RuntimeError, match=message):
        torch.vmap(function)(torch.ones(3, 3), MASKS)


def test_a_check_survives_compiled_vmap():
    packed = torch.compile(
        torch.vmap(lambda x, m: tm.pack(x, m, 2)[0]), backend="aot_eager", fullgraph=True
    )
    x = torch.randn(3, 3)
    assert torch.equal(packed(x, MASKS[[2, 2, 2]]), x[:, :2])
    with pytest.raises(RuntimeError, match="mask selects 3"):
        packed(x, MASKS)


def test_in_place_forms_write_to_the_batch():
    x = torch.zeros(3, 3)
    torch.vmap(lambda row, m: tm.masked_fill_(row, m, 1), in_dims=(1, 0))(x, MASKS)
    assert torch.equal(x, MASKS.t().float())


KEEP = torch.tensor([True, False, True])
MEAN, STD = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2.0, 4.0, 0.5])
TWINS = {
    "masked_select": (lambda x: tm.masked_select(x, KEEP), lambda x: x[:, [0, 2]].flatten()),
    "pack": (lambda x: tm.pack(x, KEEP, 2)[0], lambda x: x[[0, 2]]),
    "pack, no size": (lambda x: tm.pack(x, KEEP)[0], lambda x: x[[0, 2]]),
    "unpack_": (
        lambda x: tm.unpack_(x.cos(), KEEP, x[:2]),
        lambda x: torch.stack([x[0], x[1].cos(), x[1]]),
    ),
    "masked_scatter": (
        lambda x: tm.masked_scatter(x[0], KEEP, x[1]),
        lambda x: torch.stack([x[1, 0], x[0, 1], x[1, 1]]),
    ),
    "masked_fill_": (
        lambda x: tm.masked_fill_(x.cos(), KEEP, x[1, 1]),
        lambda x: torch.where(KEEP, x[1, 1], x.cos()),
    ),
    "where": (lambda x: tm.where(KEEP, x, x.t()), lambda x: torch.where(KEEP, x, x.t())),
    "normalize": (
        lambda x: tm.normalize(x[..., None], x[0] + MEAN, STD + x[1] ** 2),
        lambda x: (x[..., None] - (x[0] + MEAN).view(3, 1, 1)) / (STD + x[1] ** 2).view(3, 1, 1),
    ),
    "masked_mean": (lambda x: tm.masked_mean(x, KEEP, 1), lambda x: x[:, [0, 2]].mean(1)),
    "masked_amax": (lambda x: tm.masked_amax(x, KEEP), lambda x: x[:, [0, 2]].amax()),
}
TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda y: f(y).sin().sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "hessian": lambda f, x: torch.func.hessian(lambda y: f(y).sin().sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "per-sample grad": lambda f, x: torch.vmap(torch.func.grad(lambda y: f(y).sin().sum()))(
        torch.stack([x, -x])
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", TWINS)
def test_function_transforms_match_stock(name, transform):
    x = torch.randn(3, 3, dtype=torch.float64)
    torch.testing.assert_close(*(TRANSFORMS[transform](each, x) for each in TWINS[name]))
