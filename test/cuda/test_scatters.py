"""On a GPU, the spare slots of a padded scatter do not all write to one place."""

import pytest
import scatters
import torch
from cuda_graphs import observe
from functorch.compile import make_boxed_func
from support import assert_close

import torchmask
from torchmask._compat.graphs import compilers


@pytest.mark.cuda
@pytest.mark.parametrize("name", scatters.SCATTERS)
def test_writes_are_spread_and_right(name, monkeypatch):
    crowds = []

    def counting(module, inputs):
        run = scatters.CrowdCounter(module, crowds).run
        return make_boxed_func(torch.compiler.disable(run))

    monkeypatch.setattr(compilers, "boxed_nop", counting)
    program = scatters.program_of(name)
    compiled = torchmask.compile(program, static=True, backend="aot_eager")
    for count in (3, 0, 64):
        x, *rest = scatters.arguments(count)
        given = x.requires_grad_(), *rest
        actual = observe(compiled, given, "cuda", syncs=True)[0]
        assert_close(actual, observe(program, given, "cpu")[0])
    assert 1 <= max(crowds) <= 2  # a spare slot that adds nothing may meet a real one
