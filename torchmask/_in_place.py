"""In traced graphs, an in-place operator becomes the out-of-place one and a copy.

Inductor can apply a mutating custom operator to the wrong memory: it drops a copy such as
`x[1].clone()`, and then writes at the start of `x`. It also fails on complex tensors, and on views
with symbolic sizes. The copy added here is usually optimised away.
"""

from functools import partial
from typing import Any

from torch import Tensor

from torchmask import _private
from torchmask._library import with_writers
from torchmask._types import COMMON_DTYPES


def _writes_to_input(self: Tensor, *others: Any) -> bool:
    """Whether `self` is a whole input of the graph: a safe case, where the copy would stay."""
    node = _private.producer_of(self)
    tensors = [each for each in (self, *others) if isinstance(each, Tensor)]
    is_plain = all(each.dtype in COMMON_DTYPES and not each.is_neg() for each in tensors)
    return is_plain and node is not None and node.op == "placeholder"


def _through_copy(op: Any, fuses: bool, _: Any, self: Tensor, *others: Any, **options: Any) -> Any:
    if not fuses and _writes_to_input(self, *others):
        return NotImplemented
    from torchmask._graph import broadcasts_to, is_writable  # it imports sympy, which is slow

    # The in-place kernel has the errors for a `self` that would grow, or that overlaps itself.
    known = [each for each in (*self.shape, *self.stride()) if isinstance(each, int)]
    if (0 in known or len(known) == 2 * self.dim()) and not is_writable(self):
        return NotImplemented
    result = op(self, *others, **options)
    if not broadcasts_to(result.shape, self.shape):
        return NotImplemented
    self.copy_(result)
    return None


def _register() -> None:
    for name in ("masked_scatter", "masked_fill", "unpack", "normalize"):
        for op, writer in with_writers(name):
            rule = partial(_through_copy, op, name == "masked_fill")
            _private.register_decomposition(writer, rule, in_export=True)


_register()
