"""A seeded slice of the sweep. `make sweep` runs all of it."""

import itertools

import comparison
import layouts
import op_db_cases
import pytest
import rule_cases
import sweep
from opinfos import with_the_pinned_op_db

# Drawn at random from op_db, with what becomes of each one's first case.
SLICE = {
    **dict.fromkeys(
        ["bool", "argmin", "norm.fro", "new_zeros", "split_with_sizes", "view_as", "outer", "flip"],
        comparison.PADDED,
    ),
    **dict.fromkeys(["meshgrid.list_of_tensors", "nn.functional.hardsigmoid"], comparison.PADDED),
    **dict.fromkeys(["hypot", "nn.functional.margin_ranking_loss"], comparison.ASSERTED),
    **dict.fromkeys(["combinations", "logdet", "grid_sampler_3d"], comparison.REFUSED),
}


@with_the_pinned_op_db
@pytest.mark.parametrize("name", SLICE)
def test_an_operator_of_op_db(name):
    case = next(op_db_cases.cases_of(name, op_db_cases.operators()[name]))
    assert sweep.verdict_on(case, "aot_eager").startswith(SLICE[name])


def test_each_rule_meets_a_layout_other_than_the_plain_one():
    reached, ways = set(), itertools.cycle([each for each in layouts.WAYS if each != "plain"])
    for name in rule_cases.BODIES:
        case = rule_cases.case_of(name, next(ways))
        verdict = comparison.verdict_on(
            case.program, case.calls, reached, backend="aot_eager", static=True
        )
        # Tracing cummax, diagonal and cdist assumes that something is selected.
        is_asserted = name in ("scans", "windows", "distances")
        assert verdict == (comparison.ASSERTED if is_asserted else comparison.PADDED), case.name
    assert {rule for rule, _ in reached} >= sweep.RULE_NAMES
    beyond_plain = {rule for rule, kind in reached if kind not in ("mask", "whole")}
    assert sweep.RULE_NAMES - beyond_plain == sweep.TAKE_NO_LAYOUT
