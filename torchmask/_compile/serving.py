"""Runs the selections and masked writes that are not padded on torchmask's kernels.

They stay PyTorch's own calls, at a graph break or in a graph, and are served as `accelerate` would.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torchmask._accelerate import native
from torchmask._compat import entries
from torchmask._compile.graph import masks_in, name_of


def uses_a_mask(node: Node) -> bool:
    name = name_of(node)
    finds_positions = name in ("nonzero", "argwhere") or (name == "where" and len(node.args) == 1)
    return finds_positions or bool(masks_in(node))


def _nothing() -> None:
    pass


def _begin_call() -> Callable[[], None]:
    return native.close_own_block if native.open_own_block() else _nothing


def serve_running_function() -> None:
    entries.hook_running_function(_begin_call)


def _begin_backward(_: Any) -> None:
    """Autograd restores a thread's state after each node, which closes the block."""
    if not torch.compiler.is_compiling():
        native.open_own_block()


def with_backward_served(graph: Callable[..., Any]) -> Callable[..., Any]:
    """A call that was served has our backward, but a compiled graph has one of its own."""

    @functools.wraps(graph)
    def run(*args: Any) -> Any:
        results = graph(*args)
        for node in {getattr(each, "grad_fn", None) for each in results} - {None}:
            node.register_prehook(_begin_backward)  # type: ignore[union-attr]
        return results

    return run
