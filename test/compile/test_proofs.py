"""The prover against brute force, on seeded random facts about the lengths of slices."""

import operator
import random

import pytest
import sympy
import torch

from torchmask._compat.graphs.symbols import FloorDiv, Max, Min
from torchmask._compile.ir import periods
from torchmask._compile.ir.counts import Counts
from torchmask._compile.ir.proofs import Prover

RELATIONS = {
    getattr(sympy, x.title()): getattr(operator, x) for x in ("eq", "ne", "le", "lt", "ge", "gt")
}
FAR = 3000  # well past every start and period that the prover accepts
SIZE = sympy.Symbol("size", integer=True, positive=True)


def count_up_to(most):
    counts = Counts()
    counts.sizes[SIZE] = None
    return counts, counts.new(torch.tensor(0), origin=None, most=most)


def random_length(chance, n, depth):
    """A formula, and beside it the same in plain Python."""
    c = chance.choice([1, 2, 3, 5, 7, 40])
    if depth == 0:
        return chance.choice([(n, lambda k: k)] * 3 + [(sympy.Integer(c), lambda k: c)])
    (a, f), (b, g) = random_length(chance, n, depth - 1), random_length(chance, n, depth // 2)
    return chance.choice(
        [
            lambda: (a + b, lambda k: f(k) + g(k)),
            lambda: (a - b, lambda k: f(k) - g(k)),
            lambda: (a - c, lambda k: f(k) - c),
            lambda: (c * a, lambda k: c * f(k)),
            lambda: (FloorDiv(a, sympy.Integer(c)), lambda k: f(k) // c),
            lambda: (Max(a, b), lambda k: max(f(k), g(k))),
            lambda: (Min(a, b), lambda k: min(f(k), g(k))),
        ]
    )()


def random_fact(chance, n, depth=3):
    relation, offset = chance.choice(list(RELATIONS)), chance.choice([0, 0, 0, 1, 9, 150])
    (a, f), (b, g) = (random_length(chance, n, chance.randint(0, depth)) for _ in range(2))
    return relation(a, b + offset), lambda k: RELATIONS[relation](f(k), g(k) + offset)


@pytest.mark.parametrize("seed", range(4))
def test_what_is_proved_holds_for_every_count(seed):
    chance, proved, true = random.Random(seed), 0, 0
    for _ in range(150):
        most = chance.choice([5, 200, SIZE])
        counts, n = count_up_to(most)
        (fact, holds), given = random_fact(chance, n), [random_fact(chance, n, depth=1)]
        given = given[: chance.randint(0, 1)]
        possible = range(FAR if most is SIZE else most + 1)
        is_true = all(holds(k) for k in possible if all(each(k) for _, each in given))
        is_proved = Prover(counts, {each for each, _ in given}).proves(fact)
        assert is_true or not is_proved, (fact, given, most)
        if fact.free_symbols and all(each.free_symbols for each, _ in given):
            proved, true = proved + is_proved, true + is_true
    assert proved >= 0.9 * true > 10


@pytest.mark.parametrize("seed", range(2))
def test_a_truth_repeats_with_its_period(seed):
    chance, found = random.Random(seed), 0
    for _ in range(150):
        fact, holds = random_fact(chance, count_up_to(SIZE)[1])
        if cycle := periods.of_truth(fact, chance.choice([0, 2])):
            found += 1
            later = range(cycle.start, cycle.start + FAR)
            assert all(holds(k) == holds(k + cycle.period) for k in later), fact
    assert found > 50


def test_a_fact_that_first_fails_at_a_large_count():
    """Its constants are small, so trials up to a multiple of their product would all pass."""
    counts, n = count_up_to(SIZE)
    slow = n
    for _ in range(9):
        slow = FloorDiv(Max(0, slow - 1), sympy.Integer(2))
    assert periods.value_at(slow, 1000) == 0 < periods.value_at(slow, 1023)
    assert not Prover(counts, set()).proves(sympy.Eq(slow, 0))


@pytest.mark.parametrize("seed", range(2))
def test_no_length_is_above_its_bound(seed):
    chance, bounded = random.Random(seed), 0
    for _ in range(150):
        most = chance.choice([9, SIZE])
        counts, n = count_up_to(most)
        length, value_at = random_length(chance, n, 3)
        if (bound := Prover(counts, set()).upper_bound(length)) is not None:
            bounded += 1
            for size in (1, 9, 100) if most is SIZE else (most,):
                assert max(map(value_at, range(size + 1))) <= bound.subs(SIZE, size), length
    assert bounded > 100
