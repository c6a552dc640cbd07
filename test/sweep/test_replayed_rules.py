"""The rules on CUDA, as Triton kernels in the CUDA graphs of mode="reduce-overhead"."""

import os

import pytest
import rule_cases
import torch
from cuda_graphs import assert_replays
from thinning import IN_FULL

A_CROSS_SECTION = ["attention", "branches", "images", "distinct", "scatters"]
A_CROSS_SECTION += ["new tensors", "sums", "order", "selections", "writes"]
_IS_SLOW = "TORCHMASK_STAND_IN" in os.environ and not IN_FULL
_ON_A_CARD = {"boxes": "torchvision's kernel", "ffts": "cuFFT"}
NAMES = [
    pytest.param(name, marks=[pytest.mark.hardware(_ON_A_CARD[name])] if name in _ON_A_CARD else [])
    for name in (A_CROSS_SECTION if _IS_SLOW else rule_cases.BODIES)
]


def eager_code_runs(case, arguments):
    try:
        case.program(*arguments)
    except (RuntimeError, IndexError):
        return False
    return True


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_a_replay_follows_new_masks(name):
    if name == "boxes":
        pytest.importorskip("torchvision")
    if name == "writes" and torch.__version__ < "2.14":
        pytest.skip("this torch cannot trace a write to a slice of a selection with a gradient")
    case = rule_cases.case_of(name, "plain")
    calls = [each for each in case.calls if eager_code_runs(case, each)]
    assert len(calls) >= 3
    assert_replays(case.program, calls)
