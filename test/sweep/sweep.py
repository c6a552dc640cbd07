"""Operators times layouts, against eager code. `make sweep` runs it; see docs/compiler.md."""

import argparse
import sys
import typing
import zlib
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / "helpers")]

import comparison  # noqa: E402
import layouts  # noqa: E402
import long_run  # noqa: E402
import op_db_cases  # noqa: E402
import rule_cases  # noqa: E402

from torchmask._compile.fixed.layout import Kind  # noqa: E402
from torchmask._compile.fixed.rules import RULES  # noqa: E402

RULE_NAMES = set(map(comparison.name_of, RULES.values()))
# No selection can be among the operands of these.
TAKE_NO_LAYOUT = {
    "pointwise._scalar_tensor",
    "sources._item",
    "sources._masked_scatter_backward",
    "sources._mask_indices_dynamic",
    "sources._pack",
    "sources._pack_dynamic",
}
# These have no tensor operand either, and take whichever layout of the right length is at hand.
PICK_A_LAYOUT = {f"pointwise._{name}" for name in ("empty", "full", "iota", "random")}


def is_among(case, one_in):
    return zlib.crc32(case.name.encode()) % one_in == 0


def verdict_on(case, backend, reached=None):
    """static=True pads all that can be. Where it gives up, the default must still be right."""
    run = {"function": case.program, "calls": case.calls, "backend": backend}
    verdict = comparison.verdict_on(**run, reached=reached, static=True)
    gave_up = verdict.startswith((comparison.REFUSED, comparison.ASSERTED))
    if gave_up and backend == "aot_eager" and is_among(case, 7):
        comparison.verdict_on(**run, stops_at_stock=True)
    return verdict


def missing_from(reached):
    kinds = typing.get_args(Kind)
    wanted = {(x, kind) for x in RULE_NAMES - TAKE_NO_LAYOUT - PICK_A_LAYOUT for kind in kinds}
    wanted |= {(rule, "window") for rule in PICK_A_LAYOUT}
    return sorted((wanted | {(rule, "whole") for rule in TAKE_NO_LAYOUT}) - reached)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="`rules`, `op_db` or its operators; by default all"
    )
    parser.add_argument("--backend", default="aot_eager", help="inductor takes a seeded tenth")
    arguments = long_run.parse(parser)
    reached, is_sampled = set(), arguments.backend == "inductor" and not arguments.names

    def cases():
        names = arguments.names or ["rules", "op_db"]
        if "rules" in names:
            pairs = [(name, way) for name in rule_cases.BODIES for way in layouts.WAYS]
            yield from (rule_cases.case_of(*each) for each in pairs)
        if names != ["rules"]:
            for name, info in op_db_cases.operators().items():
                if name in names or "op_db" in names:
                    yield from op_db_cases.cases_of(name, info)

    chosen = (each for each in cases() if not is_sampled or is_among(each, 10))
    jobs = ((x.name, lambda x=x: verdict_on(x, arguments.backend, reached)) for x in chosen)
    with op_db_cases.without_seeding():
        failures = long_run.run(jobs, arguments)
    is_complete = arguments.part == (1, 1) and arguments.names in ([], ["rules"]) and not is_sampled
    if is_complete and (missing := missing_from(reached)):
        print(f"No case showed these rules these layouts: {missing}")
        return 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
