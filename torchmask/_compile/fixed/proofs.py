"""What follows for the counts from their bounds, and from facts that the graph asserts."""

import math
from typing import Any

import sympy
from sympy.core.relational import Relational

from torchmask._compat import symbols
from torchmask._compile.fixed.counts import Counts

_MOST_TRIALS = 500
_PIECEWISE_LINEAR = (Relational, sympy.Add, sympy.Mul, symbols.Min, symbols.Max, symbols.FloorDiv)


def _is_linear_in_pieces(fact: Any) -> bool:
    parts = [each for each in sympy.preorder_traversal(fact) if each.args]
    return all(isinstance(each, _PIECEWISE_LINEAR) for each in parts) and all(
        sum(not factor.is_Integer for factor in each.args) == 1
        for each in fact.atoms(sympy.Mul, symbols.FloorDiv)
    )


class Knowledge:
    def __init__(self, counts: Counts, facts: set[Any]) -> None:
        self._counts = counts
        self._facts = {each.canonical for each in facts if each.is_Relational}
        on_a_count = [each for each in self._facts if each.lhs in counts.values]
        self._equals = {each.lhs: each.rhs for each in on_a_count if isinstance(each, sympy.Eq)}
        least = dict.fromkeys(counts.most, 0)
        for each in on_a_count:
            if isinstance(each, sympy.GreaterThan) and each.rhs.is_Integer:
                least[each.lhs] = max(least.get(each.lhs, int(each.rhs)), int(each.rhs))
        # The lowest and highest value of each integer symbol, None where unknown.
        self._ranges: dict[Any, tuple[Any, Any]] = dict.fromkeys(counts.sizes, (1, None))
        for symbol in filter(lambda each: each.is_integer, counts.values):
            most = counts.most.get(symbol)
            highest = max(most, least[symbol]) if isinstance(most, int) else None
            self._ranges[symbol] = least.get(symbol), highest

    def implies(self, fact: Any) -> bool:
        """False means only that no proof was found."""
        if fact is sympy.true or (fact.is_Relational and fact.canonical in self._facts):
            return True
        if isinstance(fact, sympy.And):
            return all(map(self.implies, fact.args))
        if fact is sympy.false or not all(each.is_integer for each in fact.free_symbols):
            return False
        return (
            fact.xreplace(self._equals) is sympy.true
            or symbols.value_range(fact, self._ranges)[0] is sympy.true
            or self._is_implied_by_the_size_of_a_mask(fact)
            or self._holds_for_every_value(fact)
        )

    def most(self, length: Any) -> Any:
        """An upper bound of `length` as a formula in the sizes of inputs, or None."""
        counts = self._counts
        own = length.free_symbols & set(counts.values)
        terms = sympy.Add.make_args(sympy.expand(length))
        grows = length.is_polynomial(*own) and all(x.is_nonnegative or x.is_number for x in terms)
        if grows and own <= set(counts.most):
            return length.xreplace({each: symbols.expression(counts.most[each]) for each in own})
        bound = symbols.value_range(length, self._ranges)[1]
        return bound if bound.is_Integer else None

    def _is_implied_by_the_size_of_a_mask(self, fact: Any) -> bool:
        """For a size that is itself a symbol, which a range cannot hold."""
        if not (isinstance(fact, sympy.LessThan) and fact.lhs in self._counts.most):
            return False
        slack = fact.rhs - symbols.expression(self._counts.most[fact.lhs])
        return bool(slack.expand().is_nonnegative)

    def _holds_for_every_value(self, fact: Any) -> bool:
        """For the lengths of slices. Past their constants these repeat a pattern, so a finite
        number of trials covers every count."""
        if len(fact.free_symbols) != 1 or not _is_linear_in_pieces(fact):
            return False
        (symbol,) = fact.free_symbols
        given = [x for x in self._facts if x.free_symbols == {symbol} and _is_linear_in_pieces(x)]
        constants = {abs(int(x)) for each in (fact, *given) for x in each.atoms(sympy.Integer)}
        trials = 8 * math.prod(each + 1 for each in constants)
        lowest, highest = self._ranges[symbol]
        if lowest is not None and highest is not None:
            trials = min(trials, highest - lowest + 1)
        if lowest is None or trials > _MOST_TRIALS:
            return False

        def holds(condition: Any, count: int) -> bool:
            return condition.xreplace({symbol: sympy.Integer(count)}) is sympy.true

        return all(
            holds(fact, count) or not all(holds(each, count) for each in given)
            for count in range(lowest, lowest + trials)
        )
