"""Prints the table in docs/compile.md of the operators that have rules for selections."""

from collections import defaultdict

import torch

from torchmask._compile.ir.marks import NAMESPACE
from torchmask._compile.operators.table import ROWS


def rule_table() -> str:
    names = defaultdict(set)
    for operator, facts in ROWS.items():
        if "rule" not in facts or operator is torch.Tag.pointwise:
            continue
        namespace, name, *_ = str(operator).replace("::", ".").split(".")
        if namespace not in ("prims", NAMESPACE) and not name.startswith("_"):
            family = facts["rule"].__module__.rpartition(".")[2].replace("_", " ")
            names[family].add(f"`{name}`" if namespace == "aten" else f"`{namespace}.{name}`")
    rows = (f"| {family} | {', '.join(sorted(each))} |" for family, each in sorted(names.items()))
    return "\n".join(["| Family | Operators |", "|---|---|", *rows])


if __name__ == "__main__":
    print(rule_table())
