"""The typed functions, a file for each family."""
