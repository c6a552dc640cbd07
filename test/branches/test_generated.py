"""A seeded slice of `make sweep-branches`."""

import branching_programs
import comparison
import pytest
from opinfos import with_the_pinned_op_db


@with_the_pinned_op_db
@pytest.mark.parametrize("seed", range(16))
def test_a_generated_program_is_one_graph(seed):
    assert branching_programs.check(seed) == comparison.PADDED
