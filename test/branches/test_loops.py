"""Loops whose number of turns depends on data, and how the graph grows with branches."""

from unittest import mock

import pytest
import torch
from branching import assert_static, calls, compiled, each_of, masks, place_of, refusal_of, vector

import torchmask
from torchmask._compile.attempt import Attempt
from torchmask._compile.capture.branches.retrying import MOST_PATHS, MOST_TURNS
from torchmask._compile.pad import padding


def over_a_selection(x, m):
    total = x.sum()
    for value in x[m]:
        if value > 1:
            continue
        total = total * value + 1
        if total < 0:
            break
    return total


def over_a_range(x, m):
    for turn in range(len(x[m])):
        x = x.roll(1) + turn
    for turn in range(m[:4].sum(), 0, -2):
        x = x * turn
    return x


def with_enumerate_and_zip(x, m):
    x, m, total = x[:3], m[:3], x[0]
    for turn, value in enumerate(x[m], 1):
        total = total + value * turn
    for a, b, weight in zip(x[m], x[~m], (2, 3)):  # noqa: B905
        total = total + a * b * weight
    return total


def that_appends(x, m):
    parts = [x[0]]
    for value in x[m][:2]:
        parts.append(value.exp())
    return torch.stack(parts).mean() + sum([each for each in x[:2][m[:2]]])  # noqa: C416


def over_a_list_of_indices(x, m):
    for index in m.nonzero().flatten().tolist():
        x = x + x[index] * index
    return x


@each_of(
    over_a_selection, over_a_range, with_enumerate_and_zip, that_appends, over_a_list_of_indices
)
def test_a_loop_is_unrolled(function):
    assert_static(function)


def test_with_dynamic_shapes_the_bound_is_guarded():
    def step(x, m):
        total = x[0]
        for value in x[m]:
            total = total * value
        return total

    assert_static(step, [(vector(n, n), x) for n in (3, 5) for x in masks(n)], dynamic=True)


class Experts(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.listed = torch.nn.ModuleList(torch.nn.Linear(1, 1).double() for _ in range(count))
        self.named = torch.nn.ModuleDict({f"expert_{n}": x for n, x in enumerate(self.listed)})

    def forward(self, x, choice):
        result, chosen = torch.zeros_like(x), torch.nn.functional.one_hot(choice, len(self.listed))
        for expert in (chosen.sum(0) > 0).nonzero():
            expert = expert[0]
            if expert == 1:
                continue
            rows = torch.where(chosen[:, expert])[0]
            hidden = self.named[f"expert_{expert}"](self.listed[expert](x[rows, None]))
            result.index_add_(0, rows, hidden[:, 0])
        return result


def nodes_of(function, *arguments):
    """Those of dynamo's graph."""
    with mock.patch.object(Attempt, "compile", autospec=True, side_effect=Attempt.compile) as spy:
        compiled(function)(*arguments)
    return list(spy.call_args.args[1].graph.nodes)


def test_each_expert_is_traced_once():
    model, choices = Experts(4), ([0, 2, 2, 1, 3, 0], [2] * 6, [1] * 6)
    arguments = [(model, vector(), torch.tensor(each)) for each in choices]
    assert_static(lambda model, *rest: model(*rest), arguments)
    assert str(nodes_of(model, *arguments[0][1:])).count("linear") <= 2 * 3


def _none_if_empty(x, m):
    x = x.erf()
    return x[m].max() if m.any() else None


def one_turn(x, m):
    found = _none_if_empty(x, m)
    x = x if found is None else x * found
    return x.erfc()


def test_the_graph_grows_in_step_with_the_branches():
    def step(x, m, turns):
        for turn in range(turns):
            if m[turn % 6] and x[0] > 5:
                return x
            x = one_turn(x, m)
        return x

    few, more, most = (nodes_of(step, *calls(turns)[0]) for turns in (2, 4, 6))
    assert len(most) - len(more) == len(more) - len(few)
    assert [[each.target for each in most].count(name) for name in ("erf", "erfc")] == [6, 6]


def test_the_limits_allow_64_turns_and_32_paths():
    def step(x, m):
        total, parts = x.sum(), []
        for value in x[m]:
            total = total + value
        for index in range(5):
            if m[index]:
                parts.append(index)
        return total * len(parts)

    x, m = vector(size=64).detach(), torch.arange(64) % 3 == 0
    torch.testing.assert_close(compiled(step)(x, m), step(x, m))


def while_on_a_count(x, m):
    while len(x) > 2:
        x = x[x > x.mean()]
    return x.sum()


def while_true(x, m):
    while True:
        if x.sum() < 1:
            return x
        x = x / 2


def too_many_turns(x, m):
    for value in x.repeat(MOST_TURNS)[m.repeat(MOST_TURNS)]:
        x = x + value
    return x


def no_bound(x, m):
    for _ in range(int(x.sum())):
        x = x + 1
    return x


def a_count_that_grows(x, m):
    count = m.sum()
    count.add_(5)
    for _ in range(count):
        x = x + 1
    return x


def too_many_paths(x, m, parts=()):
    for index in range(40):
        parts = (*parts, index) if m[index % 6] else parts
    return x * len(parts)


@pytest.mark.parametrize(
    ("function", "line", "cause"),
    [
        (while_on_a_count, 1, "`while` loop ends on data"),
        (while_true, 2, "`while` loop ends on data"),
        (too_many_turns, 1, f"could take {6 * MOST_TURNS} turns, and the limit is {MOST_TURNS}"),
        (no_bound, 1, "has no bound"),
        (a_count_that_grows, 3, "has no bound"),
        (too_many_paths, 2, f"more than {MOST_PATHS} paths"),
    ],
)
def test_past_a_limit_it_is_refused(function, line, cause):
    refusal = refusal_of(function)
    assert cause in refusal and place_of(function, line) in refusal


def test_a_list_of_dimensions_from_arange_is_known():
    def step(x, m):
        written = torch.arange(2)
        written.data[0] = m.sum()
        return x.view(1, 2, 3).sum(torch.arange(1, 3).tolist()), x * written.tolist()[0]

    assert_static(step)


def indexed_by_a_list_of_numbers(x, m):
    order = x.detach().argsort()
    places = [(order == rank).nonzero().item() for rank in (0, 4)]
    return x[places], x[None][:, [-1, *m[:2].long().tolist()]]


def the_only_element(x, m):
    return x * x[m].item() + int(m.nonzero())


def returns_a_view_at_an_index(x, m):
    with torch.no_grad():
        place = x.argmax()
    return (x * 2)[place], x.exp().view(2, 3)[:, m[0].long()]


def numbers_among_other_indices(x, m):
    cube, i, j = x.view(3, 2, 1) * x, m[0].long(), m.sum().item() - 3
    read = cube[:, i], cube[..., j], cube[None, i, ..., j, None], cube[[2, 0], i, [j, 1]]
    masked = cube[cube[:, :, 0] > 0, j].sum(), cube[j // 2, True, i]
    return [each * 1 for each in (*read, *masked)]


def writes_at_numbers(x, m):
    y, i = x.view(2, 3) * 2, m[0].long()
    y[i] = 1
    y[0, i.item()] = x[0]
    y[..., i, None] = y[:, :1] * 3
    y[i] += x[:3]
    if m[1]:
        y[:, [m.sum().item() - 1, -1]] *= x[1]
    return y


@each_of(
    indexed_by_a_list_of_numbers,
    the_only_element,
    returns_a_view_at_an_index,
    numbers_among_other_indices,
    writes_at_numbers,
)
def test_a_number_from_a_tensor(function):
    assert_static(function)


def test_a_view_of_an_input_at_an_index_is_refused():
    assert "clone()" in refusal_of(lambda x, m: x[x.argmax()])


def test_an_index_of_no_dimensions_that_is_an_input():
    def step(x, i):
        y = x.view(2, 3) * 2
        y[:, [i.item(), 2]] = 3
        y[i, 0] = x[i]
        return y[:, i] * y[i, i]

    assert_static(step, [(vector(), torch.tensor(each)) for each in (1, 0, -2, 2)])


def test_a_number_beside_an_index_of_unknown_rank_is_refused():
    rows = [[True, False], [False, True], [True, True]]
    refusal = refusal_of(lambda x, m: x.view(3, 2, 1)[rows, m[0].long() - 1].sum())
    assert "Make that a tensor" in refusal


def test_a_bool_from_a_tensor_counts_as_a_number():
    def step(x, m):
        first, is_empty = not m[0].item(), not len(x[m])
        scale = int(m[1]) / 2 + float(is_empty) + (1 - first) + (first + is_empty)
        return x * scale, x[int(first) :].sum()

    assert_static(step)


@pytest.mark.parametrize("first", [torch.compile, torchmask.compile])
def test_static_true_after_dynamo_has_left_the_function_to_python(first):
    def routed(x, m):
        for turn in range(2):
            if m[turn]:
                x = x * 2
        return x[m].sum()

    x, m = torch.arange(3.0), torch.tensor([True, False, True])
    assert first(routed, backend="aot_eager")(x, m) == 4
    graphs = []
    step = torchmask.compile(routed, static=True, backend="aot_eager")
    with mock.patch.object(padding, "find_groups", lambda graph: graphs.append(graph) or []):
        assert step(x, m) == 4
    assert len(graphs) == 1
