"""The ONNX exporter, which has no public way for a library to add its operators."""

from collections.abc import Callable
from typing import Any

import torch

from torchmask._compat.hooks import providing, when_imported

_FEATURE = "the export of its operators to ONNX"


def add_decompositions(make_table: Callable[[], dict[Any, Callable[..., Any]]]) -> None:
    """Adds to the exporter's own table. torch's shared one would reach fake tensors too."""

    def extend(module: Any) -> None:
        stock = module.create_onnx_friendly_decomposition_table

        def with_ours(*args: Any, **kwargs: Any) -> Any:
            table = stock(*args, **kwargs)
            with providing(_FEATURE):
                table = table | make_table()
            return table

        module.create_onnx_friendly_decomposition_table = with_ours

    when_imported("torch.onnx._internal.exporter._decomp", _FEATURE, extend)


def watch_dropped_asserts(observe: Callable[[list[str]], None]) -> None:
    """`observe` gets the messages of the asserts that the exporter removes from a program."""
    feature = "the warning that ONNX has no asserts"

    def extend(module: Any) -> None:
        stock = module.remove_assertion_nodes

        def observed(graph_module: Any) -> Any:
            op = torch.ops.aten._assert_async.msg
            asserts = graph_module.graph.find_nodes(op="call_function", target=op)
            observe([each.args[1] for each in asserts])
            return stock(graph_module)

        module.remove_assertion_nodes = observed

    when_imported("torch.onnx._internal.exporter._fx_passes", feature, extend)
