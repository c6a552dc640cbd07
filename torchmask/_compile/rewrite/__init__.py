"""Replaces patterns in dynamo's graph by torchmask's operators."""
