"""From which count on, and with which period, the truth of a fact about one count repeats.

The length of a slice is made of the count `n` and integers by sums, products with an integer,
divisions by one, `min` and `max`. Each such `f` has a start, a period and a rise, so that

    f(n + period) = f(n) + rise    for every n from the start on.

That holds for `n` and for a constant. A sum has the latest start and a multiple of all periods. In
`d` periods, `f // d` rises by exactly the rise of `f`. If `f - g` does not rise, its sign repeats.
If it does, its sign is that of the rise after some periods, and stays so. Either way a comparison
repeats from some start on, and so does the choice that `min` or `max` makes.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sympy.core.relational import Relational

from torchmask._compat.graphs import formulas

_LONGEST_PERIOD = 500


class Cycle(NamedTuple):
    start: int
    period: int


class _Pattern(NamedTuple):
    start: int
    period: int
    rise: int


def value_at(formula: Any, count: int) -> Any:
    return formulas.evaluate(formula, dict.fromkeys(formula.free_symbols, count))


def shared(cycles: Sequence[Cycle | _Pattern]) -> Cycle:
    return Cycle(max(x.start for x in cycles), math.lcm(*(x.period for x in cycles)))


def of_truth(fact: Any, lowest: int) -> Cycle | None:
    """For counts from `lowest` on. None if `fact` is of another form."""
    return _of_comparisons(fact.args, lowest) if isinstance(fact, Relational) else None


def _of_comparisons(terms: Sequence[Any], lowest: int) -> Cycle | None:
    """Of how each of `terms` compares with each other."""
    found = _with_one_period(terms, lowest)
    if found is None:
        return None
    start, period, _ = found[0]
    periods_to_wait = 0
    for (f, of_f), (g, of_g) in itertools.combinations(zip(terms, found, strict=True), 2):
        rise = of_f.rise - of_g.rise
        for count in range(start, start + period) if rise else ():
            behind = (value_at(g, count) - value_at(f, count)) * (1 if rise > 0 else -1)
            periods_to_wait = max(periods_to_wait, behind // abs(rise) + 1)
    return Cycle(start + periods_to_wait * period, period)


def _with_one_period(terms: Sequence[Any], lowest: int) -> list[_Pattern] | None:
    found = [x for each in terms if (x := _pattern_of(each, lowest))]
    if len(found) < len(terms) or (cycle := shared(found)).period > _LONGEST_PERIOD:
        return None
    return [_Pattern(*cycle, each.rise * cycle.period // each.period) for each in found]


@functools.lru_cache(maxsize=1024)
def _pattern_of(formula: Any, lowest: int) -> _Pattern | None:
    if formula.is_Integer or formula.is_Symbol:
        return _Pattern(lowest, 1, int(formula.is_Symbol))
    args = formula.args
    if isinstance(formula, (*formulas.MINIMA, *formulas.MAXIMA)):
        if (cycle := _of_comparisons(args, lowest)) is None:
            return None
        first, next_ = (value_at(formula, cycle.start + each) for each in (0, cycle.period))
        return _Pattern(*cycle, next_ - first)
    if formula.is_Add and (terms := _with_one_period(args, lowest)):
        return terms[0]._replace(rise=sum(each.rise for each in terms))
    if len(args) != 2:
        return None
    if formula.is_Mul and args[0].is_Integer and (inner := _pattern_of(args[1], lowest)):
        return inner._replace(rise=inner.rise * int(args[0]))
    is_division = isinstance(formula, formulas.WHOLE_DIVISIONS) and args[1].is_Integer
    if is_division and args[1] > 0 and (inner := _pattern_of(args[0], lowest)):
        return inner._replace(period=inner.period * int(args[1]))
    return None
