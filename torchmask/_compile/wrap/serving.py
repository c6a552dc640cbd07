"""Runs the selections and masked writes that are not padded on torchmask's kernels.

They stay PyTorch's own calls, at a graph break or in a graph, and are served as `accelerate` would.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchmask._accelerate import native
from torchmask._compat.dynamo import call_hooks
from torchmask._compile.ir.calls import uses_a_mask
from torchmask._compile.ir.program import Program


def _nothing() -> None:
    pass


def _begin_call() -> Callable[[], None]:
    return native.close_own_block if native.open_own_block() else _nothing


def serve_running_function() -> None:
    call_hooks.hook_running_function(_begin_call)


def _begin_backward(_: Any) -> None:
    """Autograd restores a thread's state after each node, which closes the block."""
    if not torch.compiler.is_compiling():
        native.open_own_block()


def serve_what_is_not_padded(program: Program, graph: Callable[..., Any]) -> Callable[..., Any]:
    """A call that was served has our backward, but a compiled graph has one of its own."""
    is_all_padded = program.options.pads and not program.is_frame_refused
    if is_all_padded or not any(map(uses_a_mask, program.nodes())):
        return graph
    serve_running_function()

    @functools.wraps(graph)
    def run(*args: Any) -> Any:
        results = graph(*args)
        for node in {getattr(each, "grad_fn", None) for each in results} - {None}:
            node.register_prehook(_begin_backward)  # type: ignore[union-attr]
        return results

    return run
