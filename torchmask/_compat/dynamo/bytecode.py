"""The flow of control through a function's instructions, as dynamo lists them.

What differs between versions of Python is settled here, in activation.py and in handlers.py.
"""

import dis
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

RETURN = sys.maxsize  # the place of every instruction that returns

RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_RAISES = ("RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_OPENS_A_BLOCK = ("SETUP_FINALLY", "SETUP_WITH")  # in Python 3.10
YIELDS = ("YIELD_VALUE", "YIELD_FROM")


def constant_loaded_by(instruction: Any) -> Any:
    """NotImplemented if it loads none."""
    if instruction.opname == "LOAD_COMMON_CONSTANT":
        return dis._common_constants[instruction.arg]  # type: ignore[attr-defined]
    if instruction.opname == "LOAD_ASSERTION_ERROR":
        return AssertionError
    is_constant = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
    return instruction.argval if is_constant else NotImplemented


def _reached(
    starts: Iterable[int], successors: Callable[[int], Iterable[int]], stops: Collection[int] = ()
) -> set[int]:
    """With the stops that it meets, but nothing past them."""
    found, pending = set(), list(starts)
    while pending:
        if (place := pending.pop()) not in found:
            found.add(place)
            pending += () if place in stops else successors(place)
    return found


class Flow:
    """A *place* is the index of an instruction. Python copies a short last block into each branch
    that leads to it, and such copies have one place."""

    def __init__(self, instructions: list[Any], index_of: dict[Any, int]) -> None:
        self.instructions, self._index_of = instructions, index_of
        self.places = self._places()
        indices = range(len(instructions))
        self._next = {index: self._successors(index) for index in indices}
        self._next[RETURN] = []
        self._previous: dict[int, list[int]] = {place: [] for place in self._next}
        for place, successors in self._next.items():
            for each in successors:
                self._previous[each].append(place)
        yields = (index for index in indices if instructions[index].opname in YIELDS)
        self._ordinary = _reached([RETURN, *yields], self._previous.__getitem__)

    def _places(self) -> list[int]:
        places: list[int] = [0] * len(self.instructions)
        tails: dict[Any, int] = {}
        tail: Any = None
        for index, each in reversed(list(enumerate(self.instructions))):
            if each.opname in RETURNS:
                places[index], tail = RETURN, (each.opname, repr(each.argval))
            elif tail is None or each.target or each.opname in _RAISES or each.exn_tab_entry:
                places[index], tail = index, None
            else:
                what = each.opname, each.arg, repr(each.argval), each.starts_line, each.positions
                places[index] = tail = tails.setdefault((tail, what), index)
        return places

    def _successors(self, index: int) -> list[int]:
        instruction = self.instructions[index]
        if instruction.opname in _RAISES or self._is_assert_of_false(index):
            return []
        if instruction.opname in RETURNS:
            return [RETURN]
        found = [] if instruction.opname in _ALWAYS_JUMPS else [index + 1]
        if instruction.target and instruction.opname not in _OPENS_A_BLOCK:
            found.append(self._index_of[instruction.target])
        return [self.places[each] for each in found if each < len(self.places)]

    def _is_assert_of_false(self, index: int) -> bool:
        """`torch._assert(False, ...)` is how torchvision raises."""
        instruction, before = self.instructions[index], self.instructions[max(index - 2, 0) : index]
        return constant_loaded_by(instruction) is False and any(
            each.argval == "_assert" for each in before
        )

    def successors(self, place: int) -> list[int]:
        """For a conditional jump, the next instruction comes first."""
        return self._next[place]

    def _ordinary_successors(self, place: int) -> list[int]:
        return [each for each in self._next[place] if each in self._ordinary]

    # Errors

    def _handler(self, index: int) -> int | None:
        if entry := self.instructions[index].exn_tab_entry:
            return self._index_of[entry.target]
        return next((end for start, end in self._blocks if start < index < end), None)

    @functools.cached_property
    def _blocks(self) -> list[tuple[int, int]]:
        """The innermost comes first."""
        opening = (each for each in reversed(self.instructions) if each.opname in _OPENS_A_BLOCK)
        return [(self._index_of[each], self._index_of[each.target]) for each in opening]

    def is_handled_after(self, index: int, origin: int) -> bool:
        """Whether an error at `index` goes to a handler that was not yet active at `origin`."""
        active = _reached([origin], lambda each: filter(None, [self._handler(each)]))
        return self._handler(index) not in (None, *active)

    def way_to_a_raise(self, place: int, origin: int) -> Iterator[Any] | None:
        """The instructions from `place` on, if all that they can do is to raise."""
        if place in self._ordinary:
            return None
        way = sorted(_reached([place], self.successors))
        if any(self.is_handled_after(each, origin) for each in way):
            return None
        while self._is_assert_of_false(way[-1]) or not self._ends_a_raise(way[-1]):
            way.append(way[-1] + 1)  # the message comes after the False
        return (self.instructions[each] for each in way)

    def _ends_a_raise(self, index: int) -> bool:
        return self.instructions[index].opname in (*_RAISES, *RETURNS, *_ALWAYS_JUMPS, "POP_TOP")

    # Variables

    @functools.cached_property
    def _live(self) -> dict[int, frozenset[str]]:
        live = dict.fromkeys(self._next, frozenset[str]())
        is_settled = False
        while not is_settled:
            is_settled = True
            for index, instruction in reversed(list(enumerate(self.instructions))):
                names = frozenset().union(*(live[each] for each in self._next[index]))
                if instruction.opname == "STORE_FAST":
                    names -= {instruction.argval}
                elif "FAST" in instruction.opname:
                    given = instruction.argval
                    names |= set(given) if isinstance(given, tuple) else {given}
                if (handler := self._handler(index)) is not None:
                    names |= live[handler]
                is_settled &= names == live[index]
                live[index] = names
        return live

    def is_read_later(self, name: str, place: int) -> bool:
        """Dynamo's own analysis is too coarse in a loop."""
        return name in self._live[place]

    # Where paths meet

    @functools.cached_property
    def _post_dominators(self) -> dict[int, int]:
        """For each place, a bit for each other that lies on all of its ways to a return."""
        places = sorted(self._ordinary - {RETURN}, reverse=True)
        found = dict.fromkeys(places, -1) | {RETURN: 0}
        is_settled = False
        while not is_settled:
            is_settled = True
            for place in places:
                common = -1
                for each in self._ordinary_successors(place):
                    common &= found[each]
                is_settled &= (common | 1 << place) == found[place]
                found[place] = common | 1 << place
        return found

    def _unavoidable(self, starts: Iterable[int]) -> list[int]:
        """The places on every way from `starts` that does not raise, in order."""
        masks, common = self._post_dominators, -1
        for start in starts:
            common &= masks.get(start, -1)
        found = [each for each in masks if each != RETURN and common >= 0 and common >> each & 1]
        return [*sorted(found, key=lambda each: -masks[each].bit_count()), RETURN]

    def meeting(self, origin: int, starts: list[int], stops: Collection[int]) -> set[int]:
        """Where the paths from `starts` should be merged: the first place that they share, and the
        places at which a path turns away from it, as the `return` of `if a and b: return` does."""
        starts = [each for each in starts if each in self._ordinary] or [RETURN]
        heads = {place for place in self._next if place <= origin}  # of enclosing loops
        walls = {*stops, *heads}
        ways = [_reached([each], self._ordinary_successors, walls) for each in starts]
        shared = set.intersection(*ways) - {RETURN}
        if not shared:
            return {self._unavoidable(starts)[0]}
        first = min(shared, key=lambda place: (place in heads, abs(place - origin)))
        before = _reached([first], lambda x: (y for y in self._previous[x] if y not in walls))
        on_the_way = _reached(
            starts, lambda x: self._ordinary_successors(x) if x in before else (), [first]
        )
        return {first, *(on_the_way - before)}

    def later_meeting(self, ends: Collection[int], names: Collection[str]) -> int:
        """The next start of a statement on every way from `ends`, where `names` are done with."""
        for place in self._unavoidable(ends)[:-1]:
            is_loop = self.instructions[place].opname == "FOR_ITER"
            before = self.instructions[place - 1].opname
            begins = is_loop or before.startswith(("STORE_", "POP_TOP", "POP_ITER", "END_FOR"))
            begins |= len(self._previous[place]) > 1 or before in _ALWAYS_JUMPS
            if begins and {place} != set(ends) and self._live[place].isdisjoint(names):
                return place
        return RETURN

    def is_endless(self, origin: int, starts: list[int], ends: Collection[int]) -> bool:
        """Whether a path can come back to `origin` with no iterator to end it."""
        loops = (index for index, x in enumerate(self.instructions) if x.opname == "FOR_ITER")
        return origin in _reached(starts, self._ordinary_successors, {*ends, *loops}) - {*ends}
