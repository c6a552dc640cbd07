"""What follows for the counts from their bounds, and from facts that the graph asserts."""

import math
from typing import Any

import sympy
from sympy.core.relational import Relational

from torchmask._compat import symbols
from torchmask._compile.fixed.counts import Counts

_MOST_TRIALS = 500
_DIVISIONS = ("FloorDiv", "CleanDiv", "IntTrueDiv", "FloatTrueDiv")
_ROUNDINGS = ("ToFloat", "TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt", "Identity")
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
        highest = symbols.value_range(length, self._ranges)[1]
        return highest if highest.is_Integer else self._end(length, is_upper=True)

    def _end(self, formula: Any, is_upper: bool) -> Any:
        """One end of a formula's range, for sizes that are symbols and so fit no numeric range."""
        counts, name, args = self._counts, type(formula).__name__, formula.args
        if formula.is_number:
            return sympy.ceiling(formula) if is_upper else sympy.floor(formula)
        if formula in counts.values:
            most = counts.most.get(formula)
            return None if most is None else symbols.expression(most if is_upper else 0)
        if formula.is_Symbol:
            return formula
        if formula.is_Mul and formula.could_extract_minus_sign():
            other = self._end(-formula, not is_upper)
            return None if other is None else -other
        if name in ("Mod", "PythonMod"):
            return self._end(args[1], is_upper) if is_upper and args[1].is_positive else None
        ends = [self._end(each, is_upper) for each in args]
        if name == ("Min" if is_upper else "Max") and (known := [x for x in ends if x is not None]):
            return formula.func(*known)
        if None in ends:
            return None
        if name in ("Add", "Min", "Max"):
            return formula.func(*ends)
        # The rest grow with their operands, unless one can be negative.
        lows = [self._end(each, is_upper=False) for each in args]
        if not all(each is not None and each.is_nonnegative for each in lows):
            is_product = formula.is_Mul and is_upper and None not in lows
            reach = (symbols.Max(high, -low) for low, high in zip(lows, ends, strict=True))
            return sympy.Mul(*reach) if is_product else None
        if name == "Mul" or (name in ("Pow", "PowByNatural") and args[1].is_Integer):
            return formula.func(*ends)
        if name in _DIVISIONS and (args[1].is_integer or lows[1].is_positive):
            quotient: Any = symbols.FloorDiv(ends[0], symbols.Max(1, lows[1]))
            quotient += int(name not in _DIVISIONS[:2])
            return quotient if is_upper else sympy.Integer(0)
        if name == "OpaqueUnaryFn_sqrt":
            return ends[0] if is_upper else sympy.Integer(0)
        return ends[0] if name in _ROUNDINGS else None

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
