"""A check that fails under inductor on several threads is an error, and the process lives on."""

import pytest
from support import python

# In a process of its own, since a throw inside an OpenMP region aborts it.
FAILING = """
import torch, torchmask

def step(x, m):
    z = (x @ x).relu()
    {check}
    return z, x[m].sum()

torch.set_num_threads(2)
try:
    torchmask.compile(step, static=True)(torch.ones(300, 300), torch.arange(300) < 9)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "check", ["if z[0, 0] > 1: raise ValueError('large')", "assert z[0, 0] < 1, 'large'"]
)
def test_a_failed_check_raises(check):
    done = python("-c", FAILING.format(check=check))
    assert done.returncode == 0 and "large" in done.stdout, done.stderr
