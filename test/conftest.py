"""Makes every test repeatable, and offers each one the devices that this machine has."""

import gc
import importlib.util
import os
import random
import sys

import pytest
import torch
import without_hypothesis
from thinning import IN_FULL

if not importlib.util.find_spec("hypothesis"):  # as on an offline machine with a GPU
    without_hypothesis.install()

from hypothesis import HealthCheck, settings

# A graph that came from the cache would not reach the code under test.
# The cache of kernels stays on, since it goes by their source.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
gc.set_threshold(100_000)  # tracing makes so many objects that collecting takes a fifth

ON_STAND_IN = "TORCHMASK_STAND_IN" in os.environ

pytest.register_assert_rewrite("support", "branching", "cuda_graphs")

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
# For a longer search: pytest --hypothesis-profile=thorough
settings.register_profile("thorough", settings.get_profile("repeatable"), max_examples=1000)
settings.register_profile("brief", settings.get_profile("repeatable"), max_examples=30)
settings.load_profile("brief" if ON_STAND_IN and not IN_FULL else "repeatable")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the stand-in that `make test-cuda` sets up")
    if ON_STAND_IN and (marker := item.get_closest_marker("hardware")):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")


def _has_lost_the_gpu():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """An error of a launch shows only later, so it would be blamed on the next test."""
    result = yield
    if item.get_closest_marker("cuda"):
        torch.cuda.synchronize()
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After an illegal address or an assert, every CUDA call of the process fails."""
    result = yield
    if item.get_closest_marker("cuda") and _has_lost_the_gpu():
        if hasattr(item.config, "workerinput"):
            os._exit(1)  # the test's report has been sent, and xdist starts another worker
        item.session.shouldfail = f"{item.nodeid} has left the GPU unusable"
    return result


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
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
