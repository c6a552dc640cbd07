"""Small tensors whose values are known while tracing: the items of a loop over `nonzero()`."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchmask._compat.runtime import fake
from torchmask._compat.runtime.writes import Memory
from torchmask._compile.capture.branches.aliases import Aliases
from torchmask._compile.ir import marks
from torchmask._compile.ir.calls import function_name

_OPERATORS = [
    getattr(operator, name)
    for name in ("getitem", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "not_")
]
_METHODS = ("item", "squeeze", "unsqueeze", "view", "reshape", "flatten", "long", "int", "clone")
_COPIES = (marks.enter, marks.new_number)


class KnownValues:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._values: dict[Node, Any] = {}  # on the CPU
        self._memories: dict[Node, Memory] = {}

    def note(self, node: Node, value: Any, example: Any) -> None:
        self._values[node] = value
        if isinstance(example, Tensor):
            self._memories[node] = self._aliases.memory(example)

    def forget(self, written: set[Memory]) -> None:
        for node in (each for each, memory in self._memories.items() if memory in written):
            self._values.pop(node, None)

    def number(self, node: Node | None) -> Any:
        """The value of a number or of a tensor of one element, or None."""
        value = self._values.get(node) if node else None
        with fake.real_tensors():
            if isinstance(value, Tensor):
                return value.item() if value.numel() == 1 else None
        return value

    def follow(self, node: Node, example: Any) -> None:
        operands = node.all_input_nodes
        if not (self._values and operands) or any(x not in self._values for x in operands):
            return
        args, options = map_arg((node.args, node.kwargs), self._values.__getitem__)
        with fake.real_tensors():
            if node.target in _COPIES:
                self._values[node] = args[0]
                if operands[0] in self._memories:
                    self._memories[node] = self._memories[operands[0]]
            elif node.target in _OPERATORS:
                self.note(node, node.target(*args), example)  # type: ignore[operator]
            elif (name := function_name(node)) in _METHODS:
                self.note(node, getattr(args[0], name)(*args[1:], **options), example)
