"""Tells the rest of PyTorch about the operators. Importing it registers every rule."""

from torchmask._ops import head  # noqa: F401  (it defines operators that have rules here)
from torchmask._rules import (  # noqa: F401
    fake,
    functionalize,
    fusion,
    in_place,
    inductor_settings,
    onnx,
    onnx_checks,
    packages,
    subclasses,
    vmap,
)
