"""The one owner of checks, and the words for what static=True has assumed."""

import sys

import pytest
import sympy
import torch

import torchmask
from tools.toolchain import ROOT
from torchmask._compile.ir.checks import Checks, check
from torchmask._compile.ir.counts import Counts


def checks_on(value):
    counts = Counts()
    return Checks(counts), counts.new(torch.tensor(value), origin=None, most=100)


def test_nothing_else_emits_an_assert():
    sources = (ROOT / "torchmask/_compile").rglob("*.py")
    assert [each.name for each in sources if "assert_on_device" in each.read_text()] == [
        "checks.py"
    ]


def test_a_check_applies_only_where_its_condition_holds():
    holds = torch.tensor([True, False])
    check(holds, "unused", when=holds)
    with pytest.raises(RuntimeError, match="torchmask: a 'quoted' word"):
        check(holds, 'a "quoted" word', when=torch.tensor(True))


def test_a_fact_proves_nothing_outside_its_side():
    checks, count = checks_on(3)
    checks.sides = (0, 2)
    checks.assert_and_assume(count >= 2, "unused")
    for sides, is_known in (((0, 2), True), ((0, 2, 4), True), ((0, 3), False), ((0,), False)):
        checks.sides = sides
        assert checks.proves(count >= 1) == is_known


def test_only_what_eager_code_requires_proves_anything():
    checks, count = checks_on(5)
    checks.assert_only(count >= 4, "unused")
    assert not checks.proves(count >= 4)
    checks.assert_and_assume(sympy.Eq(count, 5), "unused")
    assert checks.proves(count >= 4)


def product(x, m, k):
    return x[m] @ x[k]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="bytecode has no columns")
def test_an_assumption_names_its_selections():
    x, line = torch.arange(4.0), product.__code__.co_firstlineno + 1
    with pytest.raises(RuntimeError) as raised:
        torchmask.compile(product, static=True, backend="aot_eager")(x, x > 0, x > 1)
    place = f"(test_checks.py:{line})"
    assert f"`x[m]` {place} and `x[k]` {place} must select the same number" in str(raised.value)
