"""The table of operators gives safe answers, and what it states of a reduction is true."""

import pytest
import torch

from torchmask._compile.operators import table
from torchmask._compile.operators.families.reductions import Fold, Scan
from torchmask._compile.operators.prices import SLOW

aten = torch.ops.aten
FOLDS = {key: row["rule"] for key, row in table.ROWS.items() if isinstance(row.get("rule"), Fold)}


@torch.library.custom_op("torchmask_test::max_pool_pad", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    "op",
    [
        aten._pack_padded_sequence.default,
        aten.linalg_qr.default,
        torch.ops.prims.svd.default,
        torch.ops.torchmask_test.max_pool_pad.default,
        len,
    ],
    ids=str,
)
def test_an_operator_that_is_not_listed_gets_the_safe_answers(op):
    facts = table.facts_of(op)
    assert (facts.rule, facts.price, facts.bound, facts.harmless) == (None, SLOW, None, None)


def test_a_tag_fills_in_what_a_row_leaves_out():
    listed, tagged = table.facts_of(aten.exp.default), table.facts_of(aten.i0.default)
    assert listed.rule is tagged.rule is not None
    assert listed.price < tagged.price == SLOW


@pytest.mark.parametrize(
    "op",
    [aten.cumsum, aten.cumsum.default, aten.max, aten.max.dim, "torchvision::roi_align"],
    ids=str,
)
def test_listing_an_operator_twice_is_an_error(op):
    before = dict(table.ROWS)
    with pytest.raises(ValueError, match="already"):
        table.declare(op, price=1.0)
    assert before == table.ROWS


def test_a_misspelt_fact_is_an_error():
    with pytest.raises(TypeError, match="harmles"):
        table.declare(aten.linalg_qr, harmles=None)


def test_a_scan_needs_its_identity():
    with pytest.raises(TypeError, match="identity"):
        Scan()


@pytest.mark.parametrize("op", FOLDS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool])
def test_an_identity_changes_no_result(op, dtype):
    """For each value alone, since one among others could hide a wrong identity."""
    if op is aten.logcumsumexp and not dtype.is_floating_point:
        pytest.skip("it takes floats alone")
    if dtype == torch.bool and op in (aten.argmax, aten.argmin):
        pytest.skip("it takes no bools")
    fold, along = FOLDS[op], () if op in (aten.max.default, aten.min.default) else (0,)
    for value in (-1e18, -2, 0, 1, 3, 1e18):
        alone = torch.tensor([value], dtype=torch.float64).to(dtype)
        padded = torch.cat([alone, torch.full((1,), fold.identity_for(dtype), dtype=dtype)])
        expected, actual = op(alone, *along), op(padded, *along)
        if isinstance(fold, Scan):
            expected = expected.expand(2)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
