"""`accelerate`: sends stock calls to torchmask in eager code, and keeps count."""

import functools
import re
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from torchmask._accelerate.stock import STOCK_CALLS, Declined

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_counting = threading.Lock()
# An operator's own errors start with its name. Those listed last are no fault of the arguments.
_BAD_ARGUMENTS = re.compile(
    r"(masked_\w+|where|pack|unpack_): (?!CUDA error|cannot allocate|the storage of)"
)


class accelerate(TorchFunctionMode):
    """Serves PyTorch's masked operators with torchmask, in a `with` block or a decorated function.

    It covers `masked_select`, `masked_scatter(_)`, `masked_fill(_)`, three-argument `where`,
    `x[mask]` and `x[mask] = value`, on the thread that enters it. A call that torchmask would not
    answer exactly as PyTorch does goes to PyTorch. Print the object for a report.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str | None], int] = {}

    def __enter__(self) -> "accelerate":
        return super().__enter__()

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def accelerated(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return accelerated

    @property
    def served(self) -> Counter[str]:
        """How many calls torchmask served, by operator."""
        return Counter({name: n for (name, why), n in self._counts.copy().items() if why is None})

    @property
    def passed(self) -> Counter[tuple[str, str]]:
        """How many calls went to PyTorch, by operator and reason."""
        return Counter({(name, why): n for (name, why), n in self._counts.copy().items() if why})

    def __str__(self) -> str:
        lines = [f"served {n:6}  {name}" for name, n in self.served.most_common()]
        lines += [f"passed {n:6}  {name}: {why}" for (name, why), n in self.passed.most_common()]
        return "\n".join(lines) or "no masked calls"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = None if torch.compiler.is_dynamo_compiling() else STOCK_CALLS.get(func)
        if call is not None and call.is_masked(args, kwargs):
            try:
                result = call.serve(args, kwargs)
            except Declined as reason:
                self._count(call.name, str(reason))
            except RuntimeError as error:
                if not _BAD_ARGUMENTS.match(str(error)):
                    raise
                # A failed call has changed nothing. PyTorch now succeeds or raises its own error.
                self._count(call.name, "arguments that torchmask rejects")
            else:
                self._count(call.name, None)
                return result
        return func(*args, **kwargs)

    def _count(self, name: str, reason: str | None) -> None:
        with _counting:
            self._counts[name, reason] = self._counts.get((name, reason), 0) + 1
