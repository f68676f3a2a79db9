"""What PPO adds to A2C. test_peers.py sets its loss beside another library's."""

import math

import pytest
import torch
from helpers import PPO, column, train
from torch import tensor

from common import Obs


def loss(logits, values, old_prob=0.5, old_value=0.0, advantage=1.0, **flags):
    batch = PPO.Batch(None, tensor([0]), tensor([old_prob]).log(), tensor([old_value]), tensor([advantage]))
    return PPO.clipped_loss(PPO.Args(norm_adv=False, ent_coef=0, **flags), logits, values, batch)


@pytest.mark.parametrize(
    ("prob", "advantage", "expected", "learns"),
    [
        (0.52, 1, -1.04, True),
        (0.75, 1, -1.1, False),
        (0.25, 1, -0.5, True),
        (0.75, -1, 1.5, True),
        (0.25, -1, 0.9, False),
    ],
)
def test_a_ratio_is_clipped_only_where_it_has_gained(prob, advantage, expected, learns):
    logits = tensor([[prob, 1 - prob]]).log().requires_grad_()
    total, metrics = loss(logits, tensor([0.0]), advantage=advantage, vf_coef=0)
    total.backward()
    assert (total.item(), logits.grad.any()) == (pytest.approx(expected), learns)
    assert metrics["losses/old_approx_kl"] == pytest.approx(-math.log(2 * prob), abs=1e-6)


@pytest.mark.parametrize(
    ("value", "clip", "error"), [(0.5, True, 0.9), (0.5, False, 0.5), (-1, True, 2), (0.05, True, 0.95)]
)
def test_the_value_loss_takes_the_larger_error(value, clip, error):
    _, metrics = loss(torch.zeros(1, 2), tensor([value]), clip_vloss=clip)
    assert metrics["losses/value_loss"] == pytest.approx(error**2 / 2)


def test_extreme_logits_stay_finite():
    """M10."""
    logits = tensor([[-1000.0, 1000.0]], requires_grad=True)
    total, metrics = loss(logits, tensor([0.0]))
    total.backward()
    assert all(value.isfinite().all() for value in (total, logits.grad, *metrics.values()))


@pytest.mark.parametrize(("target_kl", "epochs"), [(None, 4), (0.55, 2), (0.01, 1)])
def test_each_pass_takes_every_step_once_until_the_kl_is_too_large(target_kl, epochs):
    steps, seen = torch.arange(24), []

    def learn(minibatch, lr):
        assert all(torch.equal(part, minibatch.obs.vector) for part in minibatch[1:])
        seen.append(minibatch.actions)
        return {"losses/approx_kl": tensor(len(seen) / 10), "losses/clipfrac": tensor(len(seen) % 2.0)}

    metrics = PPO.run_epochs(PPO.Args(target_kl=target_kl), learn, PPO.Batch(Obs(steps, steps), *[steps] * 4), 0.0)
    passes = torch.stack(seen).view(-1, 24)
    assert len(passes.unique(dim=0)) == epochs and (passes.sort().values == steps).all()
    assert metrics["losses/clipfrac"] == 0.5


def test_the_first_minibatch_meets_the_policy_that_acted():
    flags = "--update-epochs 1 --num-minibatches 1 --log-frequency 20 --learning-rate 1e-2 --max-episode-steps 7"
    assert max(map(abs, column(train(PPO, flags), "losses/old_approx_kl"))) < 1e-6
