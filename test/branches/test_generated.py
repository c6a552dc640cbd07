"""A seeded slice of `make sweep-branches`."""

import branching_programs
import comparison
import pytest
import torch


@pytest.mark.skipif(
    not torch.__version__.startswith("2.14."), reason="the seeds draw from its op_db"
)
@pytest.mark.parametrize("seed", range(16))
def test_a_generated_program_is_one_graph(seed):
    assert branching_programs.check(seed) == comparison.PADDED
