"""Tensors, operators and the modes of a thread."""
