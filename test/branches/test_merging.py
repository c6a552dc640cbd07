"""Both sides of a branch run, and the results are those of the side that eager code takes."""

import collections
import dataclasses

import pytest
import torch
from branching import assert_static, calls, each_of, masks, place_of, refusal_of, vector
from torch.utils.checkpoint import checkpoint


def if_else(x, m):
    if m.any():
        y = x[m].max() * x
    elif x.sum() > 0:
        y = x.exp()
    else:
        y = -x
    return y.cos()


def expressions(x, m):
    a = x.sum() if m[0] or not m[1] else x.prod()
    flag = (m[2] and m[3]) or m[4]
    return a, flag, x * (not m.any()), x + (1 if m.all() else 2) + (0.5 if m[0] else 1.5)


def early_returns(x, m):
    s = x[m]
    if len(s) == 0:
        return x.sum() * 0
    if s.numel() == 1:
        return s.squeeze() * 2
    return s.var() + s[1]


def returns_of_a_conjunction(x, m):
    for index in range(4):
        if m[index] and x[index] > 0:
            return x * index
        x = x.sin()
    return x


def continue_and_break(x, m):
    total = x.sum()
    for index in range(5):
        if not m[index]:
            continue
        total = total * x[index]
        if total < -0.5:
            break
        total = total + 1
    else:
        total = total - 3
    return total


def selections_in_and_out(x, m):
    s, t = x[m], x[~m]
    if len(s) > len(t):
        u, v = s * 2, s.flip(0)
    else:
        u, v = t[1:], t[:-1]
    w = s.exp() if x[0] > 0 else s + 1
    return (u * v).sum(), (w * s).cumsum(0).sum(), len(u)


def selection_or_a_filler(x, m):
    s = x[m]
    if not len(s):
        s = x[:1] * 0
    return s.mean()


def two_shapes(x, m):
    y = x[:2] if m.any() else x[:3]
    return y.softmax(0)[0]


def _largest_or_none(x, m):
    return x[m].max() if m.any() else None


def none_from_a_callee(x, m):
    y = x.tanh()
    found = _largest_or_none(y, m)
    z = y * 2 if found is None else y * found
    return z.sum()


def _nested(x, m):
    first = _largest_or_none(x, m)
    if x[0] > 0:
        x = x + 1
    return first, _largest_or_none(x, ~m)


def none_through_two_calls(x, m):
    return sum((each for each in _nested(x.exp(), m) if each is not None), x[0])


def set_on_one_side(x, m):
    if has_any := bool(m.any()):
        scale = x[m].mean()
    y = x + 1
    if has_any:
        y = y * scale
    return y


def sum_from_a_python_zero(x, m):
    total, parts = 0, 0
    for index in range(3):
        if m[index]:
            total, parts = total + x[index], parts + 1
    return x.sum() + total / max(parts, 1)


def list_of_losses(x, m):
    losses = [x.sum()]
    for index in range(3):
        if m[index]:
            losses.append(x[index] ** 2)
    return torch.stack(losses).mean()


def comprehensions(x, m):
    kept = [x[index] for index in range(2) if m[index]]
    extra = sum(x[index] for index in range(2, 4) if m[index])
    return x * 2 + sum(kept) + extra if any(each > 0 for each in x[:3]) else x


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    parts: dict


def containers(x, m):
    if m.any():
        return Result(x[m].sum(), {"pair": Pair(x, [x * 2]), "name": "same"})
    return Result(x.sum(), {"pair": Pair(x + 1, [x * 3]), "name": "same"})


def dimension_chosen_by_data(x, m):
    dim = 0 if m.any() else 1
    return x[:4].view(2, 2).sum(dim)


def list_indexed_by_data(x, m):
    layers = [torch.sin, torch.cos, torch.exp]
    scales = (x[0], x[1], x[2])
    return layers[m.sum() % 3](x) * scales[int(m[:2].sum()) - 2]


def return_inside_no_grad(x, m):
    def scale():
        with torch.no_grad():
            if m.any():
                return x[m].max()
            return x.min()

    return x * scale()


def _none_inside_autocast(x, m):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x.t()
        if not m.any():
            return None
        return y @ y


def return_inside_autocast(x, m):
    x = x.float().view(2, 3)
    y = _none_inside_autocast(x, m)
    return x @ x.t() if y is None else y.float() @ x @ x.t()


def checkpoints(x, m):
    def inner(t):
        return t[m].max() * t if m.any() else t.cos()

    y = checkpoint(inner, x, use_reentrant=False)
    if x[0] > 0:
        y = checkpoint(inner, y.sin(), use_reentrant=False)
    return y


def comparisons_of_tensors(x, m):
    y = x * m
    if torch.equal(x, y):
        return y * 2
    return y if y.allclose(torch.zeros_like(y)) else y + 1


def identity_after_a_branch(x, m):
    y = x if m.any() else x * 2
    return y + 1 if y is x else y - 1


@each_of(
    *(if_else, expressions, early_returns, returns_of_a_conjunction, continue_and_break),
    *(selections_in_and_out, selection_or_a_filler, two_shapes, none_from_a_callee),
    *(none_through_two_calls, set_on_one_side, sum_from_a_python_zero, list_of_losses),
    *(comprehensions, containers, dimension_chosen_by_data, list_indexed_by_data),
    *(return_inside_no_grad, return_inside_autocast, checkpoints, comparisons_of_tensors),
    identity_after_a_branch,
)
def test_it_is_static(function):
    assert_static(function)


@each_of(early_returns, selections_in_and_out)
def test_with_dynamic_shapes(function):
    assert_static(function, [(vector(n, n), x) for n in (5, 7) for x in masks(n)], dynamic=True)


def test_capacity_does_not_bound_the_side_that_is_not_taken():
    def step(x, m):
        s = x[m] if m.sum() <= 2 else x[:2][m[:2]]
        t = x[:2][m[:2]]
        return (s.exp().sum() if x[0] < 9 else t.sum()) + t.sum()

    assert_static(step, [each for each in calls() if each[1].sum() != 3], capacity=2)


def test_with_inductor():
    def step(x, m):
        return early_returns(x, m) + if_else(x, m)

    assert_static(step, backend="inductor")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, m: x[:2] if m.any() else x[:3], "tensors of shapes [2] and [3]"),
        (lambda x, m: x if m.any() else x.float(), "torch.float64 and torch.float32"),
        (lambda x, m: x if m.any() else x.sum(), "tensors of 1 and 0 dimensions"),
        (lambda x, m: x if m.any() else None, "one side gives Tensor and the other None"),
        (lambda x, m: x.sum() if m.any() else 0, "one side gives Tensor and the other 0"),
    ],
)
def test_results_that_differ_are_refused_by_line_and_cause(function, cause):
    refusal = refusal_of(function)
    assert cause in refusal and place_of(function, 0) in refusal


def test_a_mask_of_no_dimensions():
    def step(x, m):
        total, y = x.sum(), x.clone()
        total[m[0]] = 0
        total[~m[1]] /= x[2][~m[1]]
        y[m[2]] = x * 2
        return total, y, x[m[3]].sum(0)

    assert_static(step)


def test_an_index_of_no_dimensions_stays_a_tensor_under_vmap():
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    def step(x, m):
        with TransformGetItemToIndex():  # as the attention masks of transformers are made
            return torch.vmap(lambda index: m[index])(torch.arange(3)) * x[:3]

    assert_static(step)


def test_a_bool_from_data_is_true_or_false():
    def step(x, m):
        read, chosen = m.any().item(), True if m[0] else False  # noqa: SIM210
        found = [read is True, read is not False, chosen is False, chosen is read, read is None]
        found.append(read == True)  # noqa: E712
        match len(x[m]) > 1:
            case True:
                x = x * 2
        return [x if each else -x for each in found]

    assert_static(step)


def test_the_identity_of_a_number_is_never_guessed():
    one = 1
    assert_static(lambda x, m: x * 2 if (1 if m[0] else 2) is one else -x)
    assert "==" in refusal_of(lambda x, m: x if len(x[m]) is one else -x)


def test_a_float_from_data_may_be_nan():
    def step(x, m):
        mean = x.detach()[m].mean().item()
        is_low = not mean > 0
        found = [mean != mean, mean * 0 == 0, mean - mean < 1, is_low, 1e17 + mean - 1e17 == 0]
        found += [max(0.0, mean) == 0, mean**2 > 0.1]
        return [x if each else -x for each in found]

    assert_static(step)


def test_a_float_from_a_count_stays_on_its_side():
    def scaled(x, m):
        s = x[m]
        if len(s) > 2:
            return s.sum() * (len(s) * 0.5) / (len(s) - 2) ** 0.5
        return s.sum()

    assert_static(scaled)
