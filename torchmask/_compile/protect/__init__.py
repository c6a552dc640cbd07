"""Keeps backward, and the sides that are not taken, from doing what eager code would not."""
