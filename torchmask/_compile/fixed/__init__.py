"""The fixed-shape pass. walk.py applies the rules in rules/ to a graph."""
