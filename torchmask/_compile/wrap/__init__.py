"""What runs around a compiled graph on each call."""
