"""Calls from several Python threads at once, and from forked DataLoader workers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from catalogue import CASES, inputs
from support import assert_same, outputs, thread_count
from torch.utils.data import DataLoader

import torchmask


def every_result(args):
    return [each for case in CASES.values() for each in outputs(case.ours(*args))]


def test_python_threads_get_what_one_thread_gets(device):
    jobs = [[arg.to(device) for arg in inputs(100 + n, 401)] for n in range(4)]
    expected = [every_result(job) for job in jobs]
    start = threading.Barrier(len(jobs))

    def work(job):
        start.wait()
        return [every_result(job) for _ in range(3)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        for rounds, alone in zip(pool.map(work, jobs), expected, strict=True):
            for results in rounds:
                assert_same(results, alone)


def test_each_thread_gets_its_own_error():
    def message(count):
        with pytest.raises(RuntimeError) as caught:
            torchmask.mask_indices(torch.ones(count, dtype=torch.bool), 0)
        return str(caught.value)

    counts = range(100_000, 100_200)
    with ThreadPoolExecutor(4) as pool:
        for count, text in zip(counts, pool.map(message, counts), strict=True):
            assert f"selects {count} positions" in text


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_forked_after_the_threads_have_started():
    jobs = [inputs(100, 401) for _ in range(2)]
    with thread_count(2):
        expected = [every_result(job) for job in jobs]
        loader = DataLoader(
            jobs,
            batch_size=None,
            collate_fn=every_result,
            num_workers=2,
            multiprocessing_context="fork",
            timeout=120,
        )
        for results, in_parent in zip(loader, expected, strict=True):
            assert_same(results, in_parent)
