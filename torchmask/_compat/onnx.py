"""The ONNX exporter, which has no public way for a library to add its operators."""

from collections.abc import Callable
from typing import Any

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
