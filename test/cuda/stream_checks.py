"""Checks that a function can be captured and replayed, and that it keeps to the current stream."""

import torch
from support import assert_close, no_sync, outputs

from bench.measure import capture


def with_gradients(function, x, y, mask):
    """The results, and the gradients of a loss on the first of them."""
    leaves = x.detach().requires_grad_(), y.detach().requires_grad_()
    results = outputs(function(*leaves, mask))
    gradients = ()
    if results[0].requires_grad:
        loss = results[0].square().sum()
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [each.detach() for each in (*results, *gradients)]


def assert_replays_match(ours, stock, new_inputs):
    """Replays with new inputs on the default stream, and on a stream that it has not seen."""
    held = [each.cuda() for each in new_inputs()]
    graph, results = capture(lambda: with_gradients(ours, *held))
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.default_stream()):
        fresh = new_inputs()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for target, source in zip(held, fresh, strict=True):
                target.copy_(source)
            graph.replay()
        torch.cuda.synchronize()
        assert_close(results, with_gradients(stock, *fresh))


def assert_ordered_on_current_stream(ours, stock, new_inputs):
    fresh = new_inputs()
    ready = [each.cuda() for each in fresh]
    stale = [each.cuda() for each in new_inputs()]
    with_gradients(ours, *stale)  # the first launch of a kernel may wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), no_sync("cuda"):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would overtake the copies
        for target, source in zip(stale, ready, strict=True):
            target.copy_(source)
        results = with_gradients(ours, *stale)
    torch.cuda.synchronize()
    assert_close(results, with_gradients(stock, *fresh))
