"""Unedited masked code under torchmask.compile, replayed in a CUDA graph."""

import copy

import pytest
import torch
from support import assert_close
from torch import nn
from torch.nn import functional

import torchmask
from bench.measure import capture


def detection_loss(model, features, boxes, labels):
    outputs = model(features)
    positive, counted = labels > 0, labels >= 0
    error = outputs[positive, :4] - boxes[positive]
    box_loss = error.abs().sum() / max(len(error), 1)
    return box_loss + functional.cross_entropy(outputs[counted][:, 4:], labels[counted])


def batch(highest_label):
    labels = torch.randint(-1, highest_label + 1, (70,))
    return torch.randn(70, 6, dtype=torch.float64), torch.randn(70, 4).double(), labels


def step(loss_of, model, inputs):
    loss = loss_of(model, *inputs)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.sub_(gradient, alpha=0.1)
    return loss.detach()


@pytest.mark.cuda
@pytest.mark.parametrize("capacity", [None, 68])
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.hardware("runs Triton"))]
)
def test_a_whole_training_step_replays_with_new_masks(backend, capacity):
    eager = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7)).double()
    model, inputs = copy.deepcopy(eager).cuda(), [each.cuda() for each in batch(2)]
    compiled = torchmask.compile(detection_loss, static=True, capacity=capacity, backend=backend)
    graph, loss = capture(lambda: step(compiled, model, inputs))
    model.load_state_dict(eager.state_dict())
    for highest_label in (2, 0, 1):  # with 0, nothing is positive
        new = batch(highest_label)
        for held, each in zip(inputs, new, strict=True):
            held.copy_(each)
        graph.replay()
        assert_close(loss, step(detection_loss, eager, new))
    assert_close([x.detach() for x in model.parameters()], [x.detach() for x in eager.parameters()])
