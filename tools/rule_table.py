"""Prints the table in docs/compile.md of the operators that the fixed-shape pass has rules for."""

from collections import defaultdict

from torchmask._compile.branches.ops import NAMESPACE
from torchmask._compile.fixed.rules import RULES


def rule_table() -> str:
    names = defaultdict(set)
    for operator, rule in RULES.items():
        namespace, name, *_ = str(operator).split(".")
        if namespace not in ("prims", NAMESPACE) and not name.startswith("_"):
            own = name if namespace == "aten" else f"{namespace}.{name}"
            names[rule.__module__.rpartition(".")[2]].add(f"`{own}`")
    rows = (f"| {kind} | {', '.join(sorted(own))} |" for kind, own in sorted(names.items()))
    return "\n".join(["| Rules for | Operators |", "|---|---|", *rows])


if __name__ == "__main__":
    print(rule_table())
