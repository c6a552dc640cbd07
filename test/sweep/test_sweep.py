"""A seeded slice of the sweep. `make sweep` runs all of it."""

import itertools

import comparison
import in_onnx
import layouts
import module_cases
import op_db_cases
import pytest
import rule_cases
import rule_coverage
import settings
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


@with_the_pinned_op_db
@pytest.mark.parametrize("setting", settings.SETTINGS)
def test_each_setting(setting):
    case = next(op_db_cases.in_place_cases_of("neg", op_db_cases.operators()["neg"]))
    assert sweep.verdict_on(case._replace(setting=setting), "aot_eager") == comparison.PADDED


@with_the_pinned_op_db
def test_the_other_kinds_of_case():
    operators, modules = op_db_cases.operators(), module_cases.modules()
    with_out = next(op_db_cases.out_cases_of("exp", operators["exp"]))
    in_error = next(op_db_cases.error_cases_of("cat", operators["cat"]))
    of_a_module = next(module_cases.cases_of("nn.Tanh", modules["nn.Tanh"]))
    verdicts = [sweep.verdict_on(each, "aot_eager") for each in (with_out, of_a_module, in_error)]
    assert verdicts[:2] == [comparison.PADDED] * 2
    assert verdicts[2].startswith((comparison.ALWAYS_AN_ERROR, comparison.REFUSED))
    pytest.importorskip("onnxruntime")
    assert in_onnx.verdict_on(of_a_module) == in_onnx.AGREES


def test_each_operator_with_a_rule_meets_a_layout_other_than_the_plain_one():
    reached, ways = set(), itertools.cycle([each for each in layouts.WAYS if each != "plain"])
    for name in rule_cases.BODIES:
        case = rule_cases.case_of(name, next(ways))
        verdict = comparison.verdict_on(
            case.program, case.calls, reached, backend="aot_eager", static=True
        )
        assert verdict == comparison.PADDED, case.name
    missing = rule_coverage.operators_missing_from(reached)
    assert missing == [], "use these operators on a selection in rule_cases.py"
