"""All that the compiler knows of each operator of the joint graph.

table.py has the facts that there are, and families/ states them. The other files are what a rule,
a price or a bound is made of.
"""

from torchmask._compile.operators import families  # noqa: F401  (they fill the table)
