"""Memory that is not there: freed storage, sizes that overflow or cannot fit, and small stacks."""

import pytest
import torch
from catalogue import CASES, each_case, inputs
from support import assert_same, python, twin

import torchmask as tm


class Shrinking(torch.utils._python_dispatch.TorchDispatchMode):
    """Shrinks the storage of one operand, just before it reaches an operator of ours."""

    def __init__(self, position, spare):
        super().__init__()
        self.position, self.spare, self.name = position, spare, None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [i for i, each in enumerate(args) if torch.is_tensor(each)]
        if op.namespace == "torchmask" and self.position < len(tensors):
            args, index = list(args), tensors[self.position]
            self.name = op._schema.arguments[index].name
            args[index] = args[index].clone()
            storage = args[index].untyped_storage()
            storage.resize_(storage.nbytes() - 1 if self.spare else 0)
        return op(*args, **kwargs or {})


@each_case()
@pytest.mark.parametrize("spare", [False, True], ids=["freed", "one byte short"])
def test_a_storage_that_is_too_small_is_refused(device, case, spare):
    for position in range(3):
        arguments = [twin(each, device) for each in inputs()]
        with Shrinking(position, spare) as mode:
            try:
                case.ours(*arguments)
            except RuntimeError as error:
                assert f": the storage of {mode.name} has" in str(error)
            else:
                assert position > 0 and mode.name is None  # the operator has fewer tensors


def test_the_storage_offset_counts(device):
    x = torch.arange(8.0, device=device)
    tail, mask = x[4:], torch.ones(4, dtype=torch.bool, device=device)
    x.untyped_storage().resize_(28)
    with pytest.raises(RuntimeError, match=r"has 28 bytes, but its shape \[4\] needs 32"):
        tm.masked_select(tail, mask)
    assert tm.masked_select(tail[:3], mask[:3]).tolist() == [4, 5, 6]


def test_an_empty_tensor_needs_no_storage(device):
    x = torch.ones(4, device=device)[4:]
    x.untyped_storage().resize_(0)
    assert tm.masked_sum(x, x > 0).item() == 0


def test_a_mask_that_is_freed_before_backward(device):
    x, _, mask = (each.to(device) for each in inputs())
    loss = tm.masked_sum(x.requires_grad_(), mask)
    mask.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        loss.backward()


# A pass over any of these shapes would take hours, so a test that ends has not made one.
OUTER_PRODUCTS = {
    "masked_select": lambda x, m: tm.masked_select(x, m),
    "masked_select, transposed": lambda x, m: tm.masked_select(x.t(), m[:, None]),
    "masked_scatter": lambda x, m: tm.masked_scatter(x, m, x[0]),
    "masked_fill": lambda x, m: tm.masked_fill(x, m, 0),
    "where": lambda x, m: tm.where(m, x, 0),
    "bool_add": lambda x, m: tm.bool_add(m, m[:, None]),
}


def column_and_row(length, device):
    """The row alternates, so that no run of it can be taken as a whole."""
    pair = torch.tensor([True, False], device=device)
    row = pair.repeat(length // 2) if length <= 2**24 else pair[:1].expand(length)
    return torch.ones((), device=device).expand(length, 1), row


@pytest.mark.parametrize("call", OUTER_PRODUCTS.values(), ids=list(OUTER_PRODUCTS))
@pytest.mark.parametrize("length", [2**32, 2**32 + 2, 3 * 2**30 + 2**29, 2**40])
def test_a_size_that_overflows_is_refused(device, call, length):
    with pytest.raises(RuntimeError, match=r"^\w+: .*overflows"):
        call(*column_and_row(length, device))


def test_a_size_in_bytes_that_overflows_is_refused(device):
    x, mask = column_and_row(2**31, device)
    for call in (
        lambda: tm.masked_select(x, mask),
        lambda: tm.pack(x[:1], mask[:1], 2**62),
        lambda: tm.mask_indices(mask[:1], 2**62),
        lambda: tm.where(mask.to("meta"), x.to("meta"), 0),
    ):
        with pytest.raises(RuntimeError, match=r"^\w+: .*overflows"):
            call()


TOO_LARGE = OUTER_PRODUCTS | {
    "pack": lambda x, m: tm.pack(x.expand(-1, len(m)), m.expand(len(x), -1)),
    "mask_indices": lambda x, m: tm.mask_indices(m.expand(len(x), -1)),
    "masked_sum": lambda x, m: tm.masked_sum(x.expand(2, -1, len(m)), m, 0),
    "normalize": lambda x, m: tm.normalize(x.expand(1, -1, len(m)), [0], [1]),
}


@pytest.mark.parametrize("call", TOO_LARGE.values(), ids=list(TOO_LARGE))
def test_a_result_that_cannot_fit_is_refused(device, call):
    x, mask = column_and_row(2**24, device)
    with pytest.raises(torch.OutOfMemoryError, match=r"^\w+: cannot allocate|CUDA out of memory"):
        call(x, mask)


def test_a_count_that_fails_its_check_is_refused():
    x, row = column_and_row(2**24, "cpu")
    mask = row.expand(len(x), -1)
    for call in (lambda: tm.pack(x.expand_as(mask), mask, 5), lambda: tm.mask_indices(mask, 5)):
        with pytest.raises(RuntimeError, match=f"mask selects {2**47} "):
            call()


def test_nothing_is_selected_from_a_vast_shape(device):
    x, mask = column_and_row(2**24, device)
    assert tm.masked_select(x, torch.zeros_like(mask)).shape == (0,)


@pytest.mark.parametrize("trailing", [1, 3])
def test_a_large_broadcast_mask_is_counted_first_and_selects_rightly(device, trailing):
    x, mask = torch.randn(1030, 1021, trailing), torch.rand(1021, 1) < 0.3
    full = mask[:, 0].expand(1030, -1)
    ours = [twin(each, device) for each in (x, mask, full)]
    assert_same(tm.masked_select(*ours[:2]), x.masked_select(mask))
    assert_same(tm.pack(ours[0], ours[2]), (x[full], full.sum()))
    assert_same(tm.pack(ours[0], ours[2], len(x[full]), check="exact"), (x[full], full.sum()))
    assert_same(tm.mask_indices(ours[2])[0], full.flatten().nonzero()[:, 0])


ON_A_SMALL_STACK = """
import threading, torch
from catalogue import CASES, inputs

def permuted(tensor):
    return tensor.permute(2, 0, 1).contiguous().permute(1, 2, 0)

def every_case():
    for x, y, m in layouts:
        for case in CASES.values():
            case.ours(x, y, m)
    print(len(CASES))

x, y, m = inputs(300, 270)
layouts = [(x, y, m), (permuted(x), y, m), (x, y, permuted(m))]
layouts.append([each[..., ::2] for each in (x, y, m)])
threading.stack_size(64 * 1024)
threading.Thread(target=every_case).start()
"""


def test_a_thread_with_a_64_kb_stack():
    done = python("-c", ON_A_SMALL_STACK, OMP_STACKSIZE="64K")
    assert (done.returncode, done.stdout) == (0, f"{len(CASES)}\n"), done.stderr
