"""The loss of a PPO step, where some actions are illegal and episodes end at different times."""

import torch
from torch import Tensor

import torchmask

CLIP, ENTROPY_BONUS = 0.2, 0.01


def step_losses(log_p: Tensor, p: Tensor, actions: Tensor, old: Tensor, gain: Tensor) -> Tensor:
    ratio = (log_p.gather(-1, actions[..., None])[..., 0] - old).exp()
    clipped = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
    return ENTROPY_BONUS * (p * log_p).sum(-1) - clipped


def ppo_loss(
    logits: Tensor, legal: Tensor, actions: Tensor, old: Tensor, advantages: Tensor, alive: Tensor
) -> Tensor:
    log_p = torchmask.masked_log_softmax(logits, legal, fill=0)  # 0 keeps the entropy finite
    p = torchmask.masked_softmax(logits, legal)
    gain = torchmask.masked_whiten(advantages, alive)
    return torchmask.masked_mean(step_losses(log_p, p, actions, old, gain), alive)


def stock_ppo_loss(
    logits: Tensor, legal: Tensor, actions: Tensor, old: Tensor, advantages: Tensor, alive: Tensor
) -> Tensor:
    log_p = logits.masked_fill(~legal, torch.finfo(logits.dtype).min).log_softmax(-1)
    kept = advantages[alive]
    gain = (advantages - kept.mean()) / (kept.var() + 1e-8).sqrt()
    return step_losses(log_p, log_p.exp(), actions, old, gain)[alive].mean()


def rollout(episodes: int, steps: int, choices: int) -> tuple[Tensor, ...]:
    """Made-up arguments for either loss."""
    actions = torch.randint(choices, (episodes, steps))
    legal = (torch.rand(episodes, steps, choices) < 0.5).scatter(-1, actions[..., None], True)
    logits = torch.randn(legal.shape)
    old = torchmask.masked_log_softmax(logits, legal).gather(-1, actions[..., None])[..., 0]
    alive = torch.arange(steps) < torch.randint(2, steps + 1, (episodes, 1))
    return logits + torch.randn(legal.shape) / 5, legal, actions, old, torch.randn(old.shape), alive


def main() -> None:
    arguments = rollout(8, 32, 18)
    loss = ppo_loss(*arguments)
    torch.testing.assert_close(loss, stock_ppo_loss(*arguments))
    print(f"loss {loss:.4f} agrees with stock")


if __name__ == "__main__":
    main()
