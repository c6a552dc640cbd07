"""Finds in dynamo's graph what has to be refused, checked or reported."""
