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


def assert_replays(loss_of, **options):
    eager = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7)).double()
    model, inputs = copy.deepcopy(eager).cuda(), [each.cuda() for each in batch(2)]
    compiled = torchmask.compile(loss_of, static=True, **options)
    graph, loss = capture(lambda: step(compiled, model, inputs))
    model.load_state_dict(eager.state_dict())
    for highest_label in (2, 0, 1):  # with 0, nothing is positive
        new = batch(highest_label)
        for held, each in zip(inputs, new, strict=True):
            held.copy_(each)
        graph.replay()
        assert_close(loss, step(loss_of, eager, new))
    assert_close([x.detach() for x in model.parameters()], [x.detach() for x in eager.parameters()])


def routed_loss(model, features, boxes, labels):
    if (labels > 2).any():
        raise ValueError("there are three classes")
    outputs, loss = model(features), features.new_zeros(())
    for label in torch.stack([(labels == each).any() for each in range(3)]).nonzero():
        loss = loss + outputs[labels == label[0]].amax() * (label[0] + 1)
    error = outputs[labels > 0, :4] - boxes[labels > 0]
    if len(error) == 0:
        return loss
    return loss + (error.square().mean().log() if labels.max() == 2 else error.abs().mean())


BACKENDS = ["aot_eager", "inductor"]


@pytest.mark.cuda
@pytest.mark.parametrize("capacity", [None, 68])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_training_step_replays_with_new_masks(backend, capacity):
    assert_replays(detection_loss, capacity=capacity, backend=backend)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_replay_takes_the_other_side_of_a_branch(backend):
    assert_replays(routed_loss, backend=backend)
