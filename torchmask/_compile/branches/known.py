"""Small tensors whose values are known while tracing: the items of a loop over `nonzero()`."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchmask._compat import fake
from torchmask._compat.dynamo import example_of
from torchmask._compile.branches import ops
from torchmask._compile.graph import name_of

_OPERATORS = [
    getattr(operator, name)
    for name in ("getitem", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "not_")
]
_METHODS = ("item", "squeeze", "unsqueeze", "view", "reshape", "flatten", "long", "int", "clone")
_COPIES = (ops.enter, ops.new_number)


class Known:
    def __init__(self) -> None:
        self._values: dict[Node, tuple[Any, int | None]] = {}  # on the CPU, with its fake's version

    def note(self, node: Node, value: Any, example: Any) -> None:
        self._values[node] = (
            value,
            fake.version_of(example) if isinstance(example, Tensor) else None,
        )

    def _value(self, node: Node) -> Any:
        value, version = self._values.get(node, (None, None))
        return value if version is None or version == fake.version_of(example_of(node)) else None

    def number(self, node: Node | None) -> Any:
        """The value of a number or of a tensor of one element, or None."""
        value = self._value(node) if node else None
        with fake.real_tensors():
            if isinstance(value, Tensor):
                return value.item() if value.numel() == 1 else None
        return value

    def follow(self, node: Node, example: Any) -> None:
        operands = node.all_input_nodes
        if not (self._values and operands) or any(self._value(x) is None for x in operands):
            return
        args, options = map_arg((node.args, node.kwargs), self._value)
        with fake.real_tensors():
            if node.target in _COPIES:
                self.note(node, args[0], example)
            elif node.target in _OPERATORS:
                self.note(node, node.target(*args), example)  # type: ignore[operator]
            elif (name := name_of(node)) in _METHODS:
                self.note(node, getattr(args[0], name)(*args[1:], **options), example)
