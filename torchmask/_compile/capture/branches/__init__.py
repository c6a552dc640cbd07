"""Python that depends on data, under static=True. docs/branches.md is the guide to this package."""
