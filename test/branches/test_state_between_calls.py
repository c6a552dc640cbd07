"""What one call stores, and the next one reads."""

import copy

import pytest
import stateful_programs
import torch
from branching import calls, compiled, each_of, masks, place_of, refusal_of, vector
from stateful_programs import AGREES, verdict_on


class State:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def counter():
    return State(seen=0, mean=0.0, was_full=False)


def adds_to_a_count(x, m, state):
    before = state.seen
    state.seen += len(x[m])
    return x * (state.seen - before)


def reads_it_first_on_a_side(x, m, state):
    if m.any():
        x = x + 1 if state.seen > 2 else x * 2
    state.seen += len(x[m])
    return x + 0


def adds_to_it_on_a_side(x, m, state):
    if m[0]:
        state.seen += len(x[m])
    return x * state.seen


def keeps_the_kinds_of_numbers(x, m, state):
    kinds = isinstance(state.seen, int) + isinstance(state.mean, float)
    y = x.float() * (state.seen / 3 + state.mean) + kinds + (state.was_full + state.was_full)
    state.seen, state.mean, state.was_full = len(x[m]), x.sum().item(), len(x[m]) > 1
    return y


@each_of(
    adds_to_a_count, reads_it_first_on_a_side, adds_to_it_on_a_side, keeps_the_kinds_of_numbers
)
def test_a_stored_count_is_a_number_on_later_calls(function):
    assert verdict_on(function, calls(), counter) == AGREES


def test_a_returned_count_that_is_passed_back_is_not_written():
    def step(x, m, total):
        total += len(x[m])
        return total

    ours, log = compiled(step), [0]
    for mask in masks():
        log.append(ours(vector(), mask, copy.deepcopy(log[-1]) if len(log) == 2 else log[-1]))
    assert log == [0, 3, 3, 4, 6, 12]


def test_a_tensor_in_the_place_of_a_count_stays_a_tensor():
    ours, state = compiled(adds_to_a_count), counter()
    for mask in masks()[:2]:
        ours(vector(), mask, state)
    state.seen = own = torch.tensor(1)
    assert not ours(vector(), masks()[0], state).any() and state.seen is own and own == 4


def test_a_power_that_needs_the_sign_of_a_stored_count_is_refused():
    def step(x, m, state):
        scaled = x * 2**-state.seen
        state.seen = len(x[m])
        return scaled

    ours, state = compiled(step), counter()
    ours(vector(), masks()[0], state)
    with pytest.raises(RuntimeError, match=r"static=True"):
        ours(vector(), masks()[0], state)


def accumulates_and_resets(x, m, state):
    state.total.add_(x.detach())
    if m.all():
        state.total = torch.zeros_like(x)
    return state.total + state.other


def test_a_tensor_with_one_name_may_be_written_and_replaced():
    def make():
        return State(total=torch.zeros(6).double(), other=torch.ones(6).double())

    assert verdict_on(accumulates_and_resets, calls() * 2, make) == AGREES


def test_a_tensor_with_two_names_is_refused():
    shared = torch.zeros(6).double()
    state = State(total=shared, other=shared)
    message = refusal_of(accumulates_and_resets, vector(), masks()[0], state)
    assert "another name" in message and place_of(accumulates_and_resets, 2) in message


def test_storing_a_tensor_that_is_written_under_its_other_name_is_refused():
    def step(x, m, state):
        state.running += x.detach()
        state.best = state.running if m.any() else state.best
        return state.best * 2

    state = State(running=torch.zeros(6).double(), best=torch.zeros(6).double())
    assert "another name" in refusal_of(step, vector(), masks()[0], state)


def asks_whether_it_is_the_other(x, m, state):
    is_same = state.total is state.other
    state.total = state.other if m.any() else state.other + 1
    return x * is_same


def writes_through_flatten(x, m, state):
    state.total.flatten()[1] += 1
    if m.all():
        state.total = state.total.T.clone()
    return x + 0


def asks_for_requires_grad(x, m, state):
    is_warm, state.other = state.total.requires_grad, state.total
    state.total = x[:4].view(2, 2).float() if m.any() else torch.zeros(2, 2)
    return x * is_warm


def swaps_two_buffers(x, m, state):
    state.total.add_(1)
    result = state.snapshot * 1
    state.total, state.other = state.other, state.total
    if m.any():
        state.snapshot = state.total
    return result


def replaces_a_tuple(x, m, state):
    (held,) = state.held
    held += 1
    state.held = (state.other if m.any() else held * 0.5,)
    return state.other * 1


def looks_through_other_operators(x, m, state):
    is_warm = (state.total * 1).requires_grad
    state.total = (x[:4].view(2, 2).float() if m.any() else torch.zeros(2, 2)) * 0.5
    return x * is_warm


@each_of(
    replaces_a_tuple,
    looks_through_other_operators,
    asks_whether_it_is_the_other,
    writes_through_flatten,
    asks_for_requires_grad,
    swaps_two_buffers,
)
def test_what_the_next_call_would_see_is_refused(function):
    state = State(total=torch.zeros(2, 2), other=torch.ones(2, 2), snapshot=torch.ones(2, 2))
    state.held = (torch.zeros(2, 2),)
    assert "this branch stores" in refusal_of(function, vector(), masks()[0], state)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 29, 54, 69])
def test_a_generated_program_agrees(seed):
    assert stateful_programs.check(seed) == AGREES
