"""Holds the ONNX model of a case against eager code, in onnxruntime."""

import contextlib
import copy
import functools
from unittest import mock

import comparison
import settings
import torch
import torch._export.utils
from torch.onnx._internal.exporter import _registration

import torchmask

AGREES, NOT_EXPORTED, NOT_CONVERTED = "agrees in onnxruntime", "not exported", "not converted"
AS_STOCK = "differs as stock's model does"


class Calling(torch.nn.Module):
    """The modules among the arguments become its own."""

    def __init__(self, program, arguments, mask=None):
        super().__init__()
        self.program, self.mask = program, mask
        self.is_given = [torch.is_tensor(each) for each in arguments]
        self.own = torch.nn.ModuleList(
            copy.deepcopy(x) for x in arguments if not torch.is_tensor(x)
        )

    def forward(self, *tensors):
        given, own = list(tensors), list(self.own)
        mask, *rest = ((given if is_given else own).pop(0) for is_given in self.is_given)
        results = self.program(mask if self.mask is None else self.mask, *rest)
        return [each for each in results if torch.is_tensor(each)]


@contextlib.contextmanager
def with_one_registry():
    """Listing the operators takes longer than converting a small program."""
    kind, utils = _registration.ONNXRegistry, torch._export.utils
    composites = functools.cache(utils._collect_all_valid_cia_ops_for_namespace)
    with (
        mock.patch.object(kind, "from_torchlib", staticmethod(functools.cache(kind.from_torchlib))),
        mock.patch.object(utils, "_collect_all_valid_cia_ops_for_namespace", composites),
    ):
        yield


def _tensors(arguments):
    return tuple(each.detach().clone() for each in arguments if torch.is_tensor(each))


def _runner(program):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    model = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names, used = program.graph_signature.user_inputs, {x.name for x in session.get_inputs()}

    def real(x):
        return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x

    def run(tensors):
        feed = {k: real(x).numpy() for k, x in zip(names, tensors, strict=True) if k in used}
        return [torch.as_tensor(each) for each in session.run(None, feed)]

    return run


def _outcome(run, *arguments):
    try:
        return run(*arguments)
    except Exception as error:
        return error


def _cause_of(error):
    return _cause_of(error.__cause__) if error.__cause__ else " ".join(str(error).split())[:250]


def _difference(got, expected):
    if isinstance(got, Exception):
        return f"onnxruntime raises {str(got)[:300]}"
    wanted = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in expected]
    scale = max(
        (x.double().nan_to_num(0, 0, 0).abs().max() for x in wanted if x.numel()), default=0
    )
    try:
        options = {"rtol": 1e-3, "atol": 1e-4 * max(float(scale), 1), "equal_nan": True}
        torch.testing.assert_close(got[len(got) - len(wanted) :], wanted, **options)
    except AssertionError as error:
        return " ".join(str(error).split())[:300]
    return None


def _is_stock_wrong_too(case, arguments, expected):
    """Given the selected positions as constants, stock's exporter meets the same operator."""
    module = Calling(case.program, arguments, arguments[0].nonzero()[:, 0])
    program = _outcome(torch.export.export, module, _tensors(arguments))
    run = program if isinstance(program, Exception) else _outcome(_runner, program)
    return callable(run) and _difference(_outcome(run, _tensors(arguments)), expected)


@torch.no_grad()
def verdict_on(case):
    torch.compiler.reset()
    calls = list(map(settings.in_float32, case.calls))
    program = _outcome(torchmask.export, Calling(case.program, calls[0]), _tensors(calls[0]))
    if isinstance(program, Exception):
        return f"{NOT_EXPORTED}: {_cause_of(program)}"
    draws = (getattr(each.target, "tags", ()) for each in program.graph.nodes)
    is_random = any(torch.Tag.nondeterministic_seeded in each for each in draws)
    if isinstance(run := _outcome(_runner, program), Exception):
        return f"{NOT_CONVERTED}: {_cause_of(run)}"
    module = program.module()
    for index, arguments in enumerate(calls):
        expected = _outcome(Calling(case.program, arguments), *_tensors(arguments))
        in_python = _outcome(module, *_tensors(arguments))
        got = _outcome(run, _tensors(arguments))
        if isinstance(in_python, Exception) and "torchmask: " in str(in_python):
            assert isinstance(got, Exception), f"call {index}: ONNX has lost {in_python}"
            is_due = isinstance(expected, Exception) or comparison.is_the_users_own(in_python)
            assert is_due, f"call {index}: eager code does not raise {in_python}"
        elif not (isinstance(expected, Exception) or is_random):
            if (
                problem := _difference(in_python, expected)
                if isinstance(in_python, Exception)
                else None
            ):
                raise AssertionError(f"call {index}: the program, in Python: {problem}")
            if problem := _difference(got, expected):
                assert _is_stock_wrong_too(case, arguments, expected), f"call {index}: {problem}"
                return AS_STOCK
    return AGREES
