"""Tells the rest of PyTorch about the operators. Importing it registers every rule."""

from torchmask._rules import fake, functionalize, onnx, subclasses, vmap  # noqa: F401
