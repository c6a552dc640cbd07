"""Every operator under plain torch.compile. A compile takes seconds, so each one holds many."""

import pytest
import torch
from catalogue import CASES, MEAN, STD, WRITERS, inputs, select
from support import F, T, assert_close, assert_same, no_sync, outputs, twin
from torch._dynamo.testing import CompileCounterWithBackend

import torchmask

FIXED_SHAPE = select(without="syncs")


def all_of(cases, side):
    functions = [getattr(case, side) for case in cases.values()]
    return lambda x, y, mask: [outputs(function(x, y, mask)) for function in functions]


def results_and_gradients(function, device, args, syncs=True):
    x, y, mask = (twin(arg, device) for arg in args)
    leaves = x.requires_grad_(), y.requires_grad_()
    with no_sync(device, unless=syncs):
        results = function(x, y, mask)
        loss = sum(each[0].square().sum() for each in results if each[0].requires_grad)
        return results, torch.autograd.grad(loss, leaves)


def assert_matches_stock(compiled, cases, device, args, syncs=True):
    actual = results_and_gradients(compiled, device, args, syncs)
    assert_close(actual, results_and_gradients(all_of(cases, "stock"), "cpu", args))


def test_one_graph_in_the_default_mode(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(all_of(CASES, "ours"), backend=counter)
    for _ in range(2):  # a new mask, and so new sizes where they depend on data
        assert_matches_stock(compiled, CASES, device, inputs(dtype=torch.float64))
    assert counter.frame_count == 1
    targets = " ".join(str(node.target) for node in counter.graphs[0].graph.nodes)
    operators = {name.split(",")[0] for name in CASES} - {"unpad", "repad"}  # made of others
    assert all(f"torchmask.{name}." in targets for name in operators)


def test_one_full_graph_for_many_shapes(device):
    compiled = torch.compile(all_of(CASES, "ours"), fullgraph=True, dynamic=True)
    assert_matches_stock(compiled, CASES, device, inputs(4, 5, torch.float64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for height, width in [(7, 7), (2, 33), (19, 6)]:
            assert_matches_stock(compiled, CASES, device, inputs(height, width, torch.float64))


@pytest.mark.cuda
def test_compiled_fixed_shapes_never_wait():
    compiled = torch.compile(all_of(FIXED_SHAPE, "ours"), fullgraph=True)
    for is_compiling in (True, False):
        args = inputs(dtype=torch.float64)
        assert_matches_stock(compiled, FIXED_SHAPE, "cuda", args, syncs=is_compiling)


def test_writes_reach_the_inputs_of_the_graph(device):
    writers = list(WRITERS.values())

    @torch.compile(fullgraph=True)
    def write_all(targets, y, mask):
        for writer, target in zip(writers, targets, strict=True):
            writer.ours(target.mT[:, 1:], y, mask)

    _, y, mask = inputs(4, 5)
    before = torch.randn(3, 5, 5)
    targets = [before.to(device, copy=True) for _ in writers]
    write_all(targets, y.to(device), mask.to(device))
    for writer, target in zip(writers, targets, strict=True):
        expected = before.clone()
        expected.mT[:, 1:] = writer.stock(before.mT[:, 1:], y, mask)
        assert_close(target, expected)


def test_a_size_that_depends_on_data_feeds_other_operators(device):
    def double_kept(library, x, mask):
        kept = library.masked_select(x, mask)
        return library.masked_scatter(x, mask, library.where(kept > 0, kept * 2, kept))

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x, mask: double_kept(torchmask, x, mask), backend=counter)
    x = torch.randn(3)
    for mask in torch.tensor([[T, F, T], [F, F, F], [F, T, F], [T, T, T]]):
        assert_close(compiled(x.to(device), mask.to(device)), double_kept(torch, x, mask))
    assert counter.frame_count == 1


def test_image_ingest(device):
    options = {"scale": 1 / 255, "dtype": torch.bfloat16, "memory_format": torch.contiguous_format}
    module = torchmask.Normalize(MEAN, STD, **options).to(device)
    image = torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
    result = torch.compile(module, fullgraph=True)(image)
    mean, std = torch.tensor([MEAN, STD]).view(2, 3, 1, 1)
    assert_same(result, ((image.cpu() * (1 / 255) - mean) / std).bfloat16())
    assert result.is_contiguous()


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_zero_std_list_raises_from_the_graph(device, inplace, fullgraph):
    compiled = torch.compile(
        lambda image: torchmask.normalize(image, [0.5], [1e-8], inplace), fullgraph=fullgraph
    )
    image = torch.ones(1, 2, 2, dtype=torch.float16, device=device)
    with pytest.raises(ValueError, match="is zero in the output dtype"):
        compiled(image)
    assert (image == 1).all()


def test_checks_on_data_raise_from_the_graph():
    @torch.compile(fullgraph=True)
    def step(image, std, mask):
        return torchmask.pack(torchmask.normalize(image, [0.0], std), mask, 1)[0]

    image, std, mask = torch.ones(2, 1, 1), torch.tensor([4.0]), torch.tensor([F, T])
    assert step(image, std, mask).item() == 0.25
    with pytest.raises(ValueError, match=r"normalize: std\[0\] = 0"):
        step(image, torch.zeros(1), mask)
    with pytest.raises(RuntimeError, match="pack: mask selects 2 rows, but size is 1"):
        step(image, std, torch.tensor([T, T]))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, mask: torchmask.masked_fill(x, mask, -1e9),
        lambda x, mask: torchmask.masked_fill_(x, mask, -1e9),
        lambda x, mask: torchmask.where(mask, x, -1e9),
    ],
    ids=["masked_fill", "masked_fill_", "where"],
)
def test_a_number_that_overflows_raises(device, call, fullgraph):
    x, mask = torch.zeros(2, dtype=torch.float16, device=device), torch.tensor([T, F]).to(device)
    with pytest.raises(RuntimeError, match="cannot be converted to type Half without overflow"):
        torch.compile(call, fullgraph=fullgraph)(x, mask)
    assert not x.any()


@pytest.mark.parametrize(("fits", "overflows"), [(-100.0, -1e9), (100, 10**9)])
def test_a_number_that_is_an_input_of_the_graph_is_checked_too(device, fits, overflows):
    compiled = torch.compile(torchmask.masked_fill, fullgraph=True, dynamic=True)
    x, mask = torch.zeros(2, dtype=torch.float16, device=device), torch.tensor([T, F]).to(device)
    assert compiled(x, mask, fits).tolist() == [fits, 0]
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(x, mask, overflows)
