"""State and syntax whose handling differs between the versions of torch and Python."""

import collections
import inspect
import random

import comparison
import pytest
import torch
from branching import assert_static, calls, each_of, masks, refusal_of, vector

import torchmask


def assert_static_or_refused(function):
    verdict = comparison.verdict_on(function, calls(), static=True, backend="aot_eager")
    assert verdict.startswith((comparison.PADDED, comparison.REFUSED))


def over_ordered_values(x, m):
    found = [x]
    for weight in collections.OrderedDict(a=2.0, b=3.0, c=5.0).values():
        if m.any():
            found.append(x * weight)
    return sum(found)


WEIGHTS = collections.OrderedDict(a=2.0, b=3.0)


def over_ordered_items(x, m):
    return sum([x * weight for _, weight in WEIGHTS.items() if m.any()], x)


def generates_from_a_range(x, m):
    return sum((x[turn] for turn in range(m.sum())), x[0] * 0)


def generates_from_enumerate(x, m):
    return sum((turn * value for turn, value in enumerate(x[m])), x[0] * 0)


@each_of(over_ordered_values, over_ordered_items, generates_from_a_range, generates_from_enumerate)
def test_no_turn_is_lost(function):
    assert_static(function)


sees_later_writes = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="dynamo loops over a copy, with no branch too"
)


@sees_later_writes
@pytest.mark.parametrize("make", [iter, lambda values: (each * 2 for each in values)])
def test_a_dict_that_only_its_iterator_still_holds(make):
    def step(x, m):
        held = {"a": x, "b": x * 2}
        values = make(held.values())
        if m.any():
            held["b"] = x * 5
        return sum(values)

    assert_static(step)


@sees_later_writes
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_loop_sees_a_write_to_a_later_item(kind):
    def step(x, m):
        levels, below = kind(a=x, b=x * 2, c=x * 3), {"a": "b", "b": "c", "c": "a"}
        for name, level in levels.items():
            if m[: ord(name) - 96].any():
                levels[below[name]] = levels[below[name]] + level
        return list(levels.values())

    assert_static(step)


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("make", [tuple, lambda items: Pair(*items), lambda items: (tuple(items),)])
@pytest.mark.parametrize("side", [True, False])
def test_a_tuple_that_one_side_replaces(make, side):
    def step(x, m):
        state = before = make([x, x + 1])
        held = {"state": state}
        if m.any():
            state, held["state"] = make([x * 2, x + 5]), make([x * 3, x + 7])
        return state, before, held["state"]

    def step_on_the_other_side(x, m):
        state = before = make([x, x + 1])
        if m.any():
            x = x * 3
        else:
            state = make([x * 2, x + 5])
        return x, state, before

    is_named = type(make([1, 2])) is Pair  # older versions of dynamo take one to be mutable
    (assert_static_or_refused if is_named else assert_static)(
        step if side else step_on_the_other_side
    )


def test_a_named_tuple_with_a_replaced_field():
    def step(x, m):
        state = Pair(x, x + 1)
        if m.any():
            state = state._replace(first=x * 2)
        return state, state.first * state.second

    (assert_static if torch.__version__ >= "2.15" else assert_static_or_refused)(step)


class Holder:
    def __init__(self, x):
        self.a, self.b = x, x * 2


iterates_vars = pytest.mark.skipif(torch.__version__ < "2.13", reason="dynamo cannot trace that")


@iterates_vars
@pytest.mark.parametrize("appends", [False, True])
def test_a_loop_over_an_objects_attributes(appends):
    def step(x, m):
        found = [x]
        for value in vars(Holder(x)).values():
            if m.any() and appends:
                found.append(value)
            elif m.any():
                found[0] = found[0] + value
        return sum(found)

    (assert_static_or_refused if appends else assert_static)(step)


class Items(list):
    pass


class Members(set):
    pass


def counts(state):
    state["a"] += 1


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (lambda: collections.Counter(a=1), counts, lambda state: state["a"]),
        (lambda: Items([1]), lambda state: state.append(2), len),
        (lambda: Members([1]), lambda state: state.add(2), len),
        (lambda: collections.deque([1]), lambda state: state.append(2), len),
    ],
    ids=["Counter", "list", "set", "deque"],
)
@pytest.mark.parametrize("side", [True, False])
def test_a_change_that_cannot_be_merged_is_refused(make, change, read, side):
    def step(x, m, state):
        if m.any():
            change(state)
        return x * read(state)

    def step_on_the_other_side(x, m, state):
        if m.any():
            x = x * 2
        else:
            change(state)
        return x * read(state)

    refusal_of(step if side else step_on_the_other_side, vector(), masks()[1], make())


def test_a_draw_on_the_side_not_taken_changes_no_later_one():
    def step(x, m):
        generator = random.Random(0)
        if m.any():
            generator.random()
        return x * generator.randint(1, 100)

    assert_static_or_refused(step)


def test_buffers_that_are_assigned_on_several_sides():
    """An assignment asks for a signature, which dynamo caches."""

    def step(x, m, norm):
        if m.any():
            norm.running_mean = norm.running_mean + 1
        if m.all():
            norm.running_var = norm.running_var + 1
        norm.num_batches_tracked += 1
        return x + norm.running_mean * norm.running_var

    assert_static(step, calls(torch.nn.BatchNorm1d(6)))


def test_an_object_that_dynamo_first_caches_on_a_side():
    def step(x, m):
        if m.any():
            x = x * len(inspect.signature(counts).parameters)
        return x * len(getattr(inspect.signature(counts), "parameters", ()))

    assert_static(step)


@pytest.mark.parametrize("make", [lambda key: {key}, lambda key: {key: 1}], ids=["set", "dict"])
def test_an_object_that_is_held_only_as_a_key(make):
    def step(x, m):
        keys = make(Holder(x))
        for each in keys:
            if m.any():
                each.a = each.a * 2
        return sum(each.a for each in keys)

    assert_static(step)


class Blank:
    pass


def adds_attributes_in_two_orders(x, m):
    held = Blank()
    if m.any():
        held.a, held.b = x, x * 2
    else:
        held.b, held.a = x * 3, x * 4
    return torch.cat(list(vars(held).values()))


def has_equal_keys_of_two_types(x, m):
    held = {1: x} if m.any() else {True: x * 3}
    return x * (2 if next(iter(held)) is True else 3)


def has_equal_members_of_two_types(x, m):
    held = {1} if m.any() else {1.0}
    return x * (2 if isinstance(next(iter(held)), float) else 3)


@iterates_vars
def test_the_order_of_attributes_is_kept():
    assert_static(adds_attributes_in_two_orders)


@each_of(has_equal_keys_of_two_types, has_equal_members_of_two_types)
def test_what_only_looks_equal_stays_apart(function):
    assert_static(function)


def test_the_callers_attributes_may_be_set_in_any_order():
    def step(x, m, held):
        if m.any():
            held.a, held.b = x, x * 2
        else:
            held.b, held.a = x * 3, x * 4
        return held.a - held.b

    assert_static(step, calls(Holder(torch.zeros(6, dtype=torch.float64))))


ON_ONE_LINE = """
def step(x, m):
    try: return x[m].max()
    except RuntimeError: return x.sum()
"""


def test_a_try_on_one_line_is_seen():
    scope = {}
    exec(ON_ONE_LINE, scope)
    x = torch.ones(3)
    assert torchmask.compile(scope["step"], backend="aot_eager")(x, x < 0) == 3
