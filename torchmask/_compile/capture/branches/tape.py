"""The nodes and decisions of one graph, in the order in which tracing met them.

Dynamo cannot resume a call from its middle. So to reach the other side of a branch inside a call,
the call is traced again, and the tape hands out the nodes that exist already.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo.frames import Site
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import symbols
from torchmask._compat.runtime import trees
from torchmask._compile.report.findings import Refusal
from torchmask._compile.report.wording import USE_WHERE


class Choice(NamedTuple):
    site: Site
    truth: bool
    branch: Any = None  # None if the truth was known


Event = Node | Choice


def _name(target: Any) -> str:
    return getattr(target, "__name__", str(target))


def _tensors_among(args: Any) -> list[Node]:
    found = (each for each in trees.tree_leaves(args) if isinstance(each, Node))
    return [
        each for each in found if each.op != "get_attr" and isinstance(example_of(each), Tensor)
    ]


def _is_optional(event: Event) -> bool:
    """What tracing has learnt of a count since can turn a number into a constant."""
    if isinstance(event, Choice):
        return event.branch is None
    return isinstance(example_of(event), (*symbols.SYMBOLIC, int, float))


class Tape:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self._ahead = deque[Event]()

    @property
    def is_replaying(self) -> bool:
        return bool(self._ahead)

    def replay(self, events: list[Event]) -> None:
        self._ahead.extend(events)

    def _next(self, matches: Callable[[Event], bool]) -> Any:
        while self._ahead:
            self.events.append(event := self._ahead.popleft())
            if matches(event):
                return event
            if not _is_optional(event):
                break
        raise Refusal("the code before this branch does not trace the same way twice", USE_WHERE)

    def next_node(self, op: str, target: Any, args: Any, kwargs: Any) -> Node:
        tensors = _tensors_among([args, dict(kwargs or {})])
        return self._next(
            lambda event: (
                isinstance(event, Node)
                and _name(event.target) == _name(target)
                and _tensors_among([event.args, dict(event.kwargs)]) == tensors
            )
        )

    def next_choice(self, site: Site) -> Choice:
        return self._next(lambda event: isinstance(event, Choice) and event.site == site)
