"""Nothing is traced twice without need, and nothing is kept from another version of torchmask."""

import shutil
from pathlib import Path

import pytest
import torch
from catalogue import MEAN, STD, inputs, select
from support import python

import torchmask


def traces(function, calls):
    count = 0

    def backend(graph, examples):
        nonlocal count
        count += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for arguments in calls:
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    return count


def test_no_default_makes_dynamo_start_again():
    def everything(x, y, mask):
        return [case.ours(x.exp(), y, mask) for case in select(without="unmasked").values()]

    assert traces(everything, [inputs(4, 5), inputs(7, 6)]) == 1


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x: torchmask.normalize(x, x[:, 0, 0], x[:, 0, 1]),
        lambda x: torchmask.normalize_(x, x[:, 0, 0].clone(), [2.0]),
        lambda x: torchmask.normalize(x, 0.5, (2.0,), scale=0.25),
        torchmask.Normalize(MEAN, STD),
        torchmask.Normalize(MEAN, STD, inplace=True),
    ],
)
def test_nor_does_the_default_scale(normalize):
    assert traces(lambda x: normalize(x.exp()), [[torch.rand(3, n, 4)] for n in (5, 7, 11)]) == 1


def test_nor_do_the_defaults_of_the_statistics():
    def defaults(x, y, mask):
        loss = torchmask.linear_cross_entropy(x, y[0], mask[..., 0].long())
        return torchmask.masked_whiten(x, mask), torchmask.masked_log_softmax(x, mask), loss

    assert traces(defaults, [inputs(4, 5), inputs(7, 6)]) == 1


def test_a_float_that_changes_is_followed():
    compiled = torch.compile(torchmask.normalize, backend="aot_eager", dynamic=True)
    for number in (2.0, 4.0):
        assert compiled(torch.ones(1, 1, 1), [number], number, scale=number * 3).item() == 2


UPGRADE = """
import concurrent.futures, torch, torchmask
from torch._dynamo.utils import counters
from torchmask import _library

def compile_and_run():
    torch._inductor.config.unsafe_marked_cacheable_functions = {}
    torch.compile(lambda m: torchmask.bool_sum(m))(torch.ones(3, dtype=torch.bool))
    print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])

def as_in_a_new_process():
    torch._dynamo.reset(), counters.clear(), _library.source_digest.cache_clear()
    another_thread.submit(compile_and_run).result()

another_thread = concurrent.futures.ThreadPoolExecutor(1)  # torch 2.11 can crash in a third
as_in_a_new_process()
as_in_a_new_process()
with open("torchmask/_rules/fake.py", "a") as source:
    source.write("# a correction")
as_in_a_new_process()
_library.BUILD_INFO["sources"] = "a corrected kernel"
as_in_a_new_process()
"""


def test_the_compile_caches_notice_an_upgrade(tmp_path, monkeypatch):
    shutil.copytree(Path(torchmask.__file__).parent, tmp_path / "torchmask")
    monkeypatch.delenv("TORCHINDUCTOR_FX_GRAPH_CACHE")
    monkeypatch.delenv("TORCHINDUCTOR_AUTOGRAD_CACHE")
    done = python("-c", UPGRADE, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    assert done.stdout.splitlines() == ["0 0", "1 1", "0 0", "0 0"], done.stderr
