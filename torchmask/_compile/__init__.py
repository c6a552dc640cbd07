"""`torchmask.compile`, and the backend that torch.compile knows as "torchmask"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from torchmask._compat import dynamo, inductor
from torchmask._compile import fusion, in_place  # noqa: F401  (they register rules)
from torchmask._library import source_digest


@dataclass(unsafe_hash=True)  # not frozen, since dynamo sets an attribute on a backend
class Backend:
    """Rewrites masked indexing, then hands the graph to another backend."""

    then: str | Callable[..., Any] = "inductor"

    __name__ = "torchmask"

    def __call__(
        self, module: GraphModule, inputs: list[Any], mode: str | None = None, options: Any = None
    ) -> Any:
        from torchmask._compile.rewrite import rewrite  # it imports sympy, which is slow

        for each in module.modules():  # the body of a checkpoint is a graph of its own
            if isinstance(each, GraphModule):
                rewrite(each)
        return dynamo.resolve_backend(self.then, mode, options)(module, inputs)


backend = Backend()
dynamo.name_backend("torchmask", "torchmask._compile:backend")
inductor.add_to_cache_keys(source_digest)


def compile(fn_or_module: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`torch.compile`, with masked indexing rewritten into operators of fixed shape.

    `y[m] = z[m]`, `y[m] = rows`, `y[m] += v`, `masked_scatter` and the `sum`, `mean`, `amax` and
    `amin` of `x[m]` then need no host sync, forward or backward. Whatever cannot be proved
    equivalent is left alone. The options are those of `torch.compile`.
    """
    if fn_or_module is None:
        return lambda decorated: compile(decorated, **options)
    then = options.pop("backend", "inductor")
    compiled: Any = torch.compile(fn_or_module, backend=Backend(then), **options)
    if isinstance(compiled, torch.nn.Module):
        compiled.forward = dynamo.capturing_selections(compiled.forward)
        return compiled
    return dynamo.capturing_selections(compiled)
