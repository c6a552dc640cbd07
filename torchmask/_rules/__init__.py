"""Tells the rest of PyTorch about the operators. Importing it registers every rule."""

from torchmask._ops import head  # noqa: F401  (it defines operators that have rules here)
from torchmask._rules import fake, functionalize, onnx, onnx_checks, packages, subclasses, vmap  # noqa: F401
