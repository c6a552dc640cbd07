"""A file for each family of operators. docs/compiler.md says how to add one."""

from torchmask._compile.operators.families import (  # noqa: F401
    attention,
    borders,
    by_sample,
    counting,
    elementwise,
    factories,
    indexing,
    products,
    reductions,
    sorting,
    sources,
    views,
    without_rules,
)
