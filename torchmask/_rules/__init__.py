"""Tells the rest of PyTorch about the operators. Importing it registers every rule."""

from torchmask._rules import fake, subclasses, vmap  # noqa: F401
