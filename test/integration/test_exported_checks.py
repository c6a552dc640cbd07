"""Checks and exact arithmetic in an exported program, wherever it runs."""

import pytest
import torch
from test_static_export import Calling, in_aotinductor, in_onnxruntime, reloaded
from torch import nn
from torch.testing import assert_close

import torchmask

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def first(count, size=6):
    return torch.arange(size) < count


def step(x, m, case):
    """Each `case` asks for something that fails unless two rows are selected."""
    masks = [m & (case == each) | first(2) & (case != each) for each in range(4)]
    if case == 4 and m[2]:
        raise ValueError("the third is set")
    y = x.clone()
    y[masks[0]] = x[:2]
    return y, x[masks[1]].argmax(), x[masks[2]].sqrt().sum(), (x[masks[3]] * x[first(2)]).sum()


def operators(x, m, case):
    masks = [m & (case == each) | first(2) & (case != each) for each in range(4)]
    std = torch.where((case == 4) & m[2], 0.0, torch.ones(1))
    return (
        torchmask.pack(x, masks[0], 2)[0],
        torchmask.unpack(x, masks[1], x[:2] * 2, check="exact"),
        torchmask.mask_indices(masks[2], 2)[0],
        torchmask.masked_scatter(x, masks[3][:, None], x[:2] * 2),
        torchmask.normalize(x[None], std, std),
    )


def assert_each_fails(run, function, failures, names_it):
    x = torch.rand(6, 3)
    assert_close(tuple(run(x, first(2), torch.tensor(0))), function(x, first(2), torch.tensor(0)))
    for case, (count, words) in enumerate(failures):
        with pytest.raises(Exception, match=words if names_it else None):
            run(x, first(count), torch.tensor(case))


EXAMPLE = torch.rand(6, 3), first(2), torch.tensor(0)
OF_OPERATORS = [(3, f"torchmask_{x}_") for x in ("pack", "unpack", "mask_indices")]
OF_OPERATORS += [(3, "torchmask_masked_scatter_"), (3, "std_has_a_zero")]


def test_onnx_keeps_the_checks_of_export():
    program = reloaded(torchmask.export(Calling(step), EXAMPLE, capacity=3))
    failures = [(3, "more_or_fewer"), (0, "selects_nothing"), (4, "than_capacity")]
    failures += [(3, "select_the_same_number"), (3, "ValueError_the_third_is_set")]
    assert_each_fails(in_onnxruntime(program), step, failures, names_it=True)


def test_onnx_keeps_the_checks_of_operators():
    program = torch.export.export(Calling(operators), EXAMPLE)
    assert_each_fails(in_onnxruntime(program), operators, OF_OPERATORS, names_it=True)


def test_a_package_stops_at_the_check_of_an_operator(tmp_path):
    program = torch.export.export(Calling(operators), EXAMPLE)
    assert_each_fails(in_aotinductor(program, tmp_path), operators, OF_OPERATORS, names_it=False)


def test_onnx_keeps_the_names_of_results_and_a_returned_input():
    def function(x, m):
        return torchmask.pack(x, m, 2)[0] + 1, x

    model = in_onnxruntime(torch.export.export(Calling(function), EXAMPLE[:2]))
    assert model.model.graph.outputs[0].name.startswith("add")
    assert_close(tuple(model(*EXAMPLE[:2])), function(*EXAMPLE[:2]))


def test_onnx_keeps_every_digit():
    def function(keys, m):
        chosen, weights = keys[m], torch.empty(40, 2)
        weights[:] = 0.5
        digits = chosen // 10, chosen.div(-7, rounding_mode="trunc"), chosen.fmod(10), chosen % 10
        share = chosen[: int(len(chosen) * 0.7)]
        return (
            *(each.sum() for each in digits),
            m * (99 // len(chosen)),
            (share * 0 + 1).sum(),
            weights.sum(),
        )

    given = (2**24 + 1) * (torch.arange(40) - 9) * 12345, first(30, 40)
    model = in_onnxruntime(torchmask.export(Calling(function), given))
    assert_close(tuple(model(*given)), function(*given), rtol=0, atol=0)


class Writing(nn.Module):
    def forward(self, a, b):
        a[a > 0.5] = 0
        return b.sum()


def test_a_program_checks_that_a_written_input_lies_apart(tmp_path):
    program = reloaded(torchmask.export(Writing(), (torch.rand(6), torch.rand(6))))
    both = torch.ones(12)
    for run in (program.module(), in_aotinductor(program, tmp_path)):
        assert run(both[:6], both[6:]) == 6
        with pytest.raises(RuntimeError):
            run(both[3:9], both[6:])
    columns = both.view(6, 2).fill_(1).unbind(1)
    assert program.module()(*columns) == 6
    schema = "torchmask_export::are_apart(Tensor written, Tensor[] others) -> Tensor"
    assert str(torch.ops.torchmask_export.are_apart.default._schema) == schema  # programs hold it


def test_an_argument_may_not_be_a_parameter_if_one_of_them_is_written():
    class Reading(nn.Linear):
        def forward(self, a):
            a[a > 0] = 0
            return self.bias.sum()

    run = torchmask.export(Reading(6, 6), (torch.rand(6),)).module()
    with pytest.raises(RuntimeError, match="shares memory"):
        run(run.bias.detach())


def test_examples_that_overlap_are_an_error():
    with pytest.raises(ValueError, match="shares memory"):
        torchmask.export(Writing(), (x := torch.rand(6), x))
