"""Short, complete programs. The benchmarks time some of them."""
