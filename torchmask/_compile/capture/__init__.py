"""Steers dynamo, so that selections and branches on data become part of one graph."""
