"""The tracer: its frames, bytecode, variables and graphs."""
