"""The ONNX exporter, which has no public way for a library to add its operators."""

from collections.abc import Callable
from typing import Any

from torchmask._compat.imports import when_imported


def add_decompositions(make_table: Callable[[], dict[Any, Callable[..., Any]]]) -> None:
    """Adds to the exporter's own table. torch's shared one would reach fake tensors too."""

    def extend(module: Any) -> None:
        stock = module.create_onnx_friendly_decomposition_table
        module.create_onnx_friendly_decomposition_table = lambda *given: (
            stock(*given) | make_table()
        )

    when_imported("torch.onnx._internal.exporter._decomp", extend)
