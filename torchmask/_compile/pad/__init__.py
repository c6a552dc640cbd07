"""Gives each selection in the joint graph a fixed shape."""
