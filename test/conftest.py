"""Makes every test repeatable, and offers each one the devices that this machine has."""

import os
import random
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

# The compile cache does not notice a changed schema or derivative.
os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"

pytest.register_assert_rewrite("support")

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
# For a longer search: pytest --hypothesis-profile=thorough
settings.register_profile("thorough", settings.get_profile("repeatable"), max_examples=1000)
settings.load_profile("repeatable")

_CUDA_MARKS = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_CUDA_MARKS)])
def device(request):
    """The name of a device. `pytest -m cuda` selects the GPU half of the tests that take it."""
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    random.seed(0)
    torch.manual_seed(0)
    yield
    if "torch._dynamo" in sys.modules:  # slow to import, so left to the tests that compile
        torch._dynamo.reset()
