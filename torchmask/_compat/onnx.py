"""The ONNX exporter, which has no public way for a library to add its operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchmask._compat.features import Feature, providing
from torchmask._compat.hooks import when_imported


def add_decompositions(make_table: Callable[[], dict[Any, Callable[..., Any]]]) -> None:
    """Adds to the exporter's own table. torch's shared one would reach fake tensors too."""

    def extend(module: Any) -> None:
        stock = module.create_onnx_friendly_decomposition_table

        @functools.wraps(stock)
        def with_ours(*args: Any, **kwargs: Any) -> Any:
            table = stock(*args, **kwargs)
            with providing(Feature.ONNX):
                table = table | make_table()
            return table

        module.create_onnx_friendly_decomposition_table = with_ours

    when_imported("torch.onnx._internal.exporter._decomp", Feature.ONNX, extend)


def watch_dropped_asserts(observe: Callable[[list[str]], None]) -> None:
    """`observe` gets the messages of the asserts that the exporter removes from a program."""

    def extend(module: Any) -> None:
        stock = module.remove_assertion_nodes

        @functools.wraps(stock)
        def observed(*args: Any, **kwargs: Any) -> Any:
            messages = []
            with providing(Feature.ONNX_WARNING):
                op, graph = torch.ops.aten._assert_async.msg, args[0].graph
                messages = [x.args[1] for x in graph.find_nodes(op="call_function", target=op)]
            observe(messages)
            return stock(*args, **kwargs)

        module.remove_assertion_nodes = observed

    when_imported("torch.onnx._internal.exporter._fx_passes", Feature.ONNX_WARNING, extend)
