"""What Rainbow adds to DQN. test_peers.py sets its loss beside another library's."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import DQN, RAINBOW, column, main, read, small, task_for, train
from hypothesis import given
from hypothesis import strategies as st
from test_maths import dqn_parts
from test_values import QUICK
from torch import tensor


def test_the_projection_shares_a_return_between_its_neighbours():
    returns, probs = tensor([[-7.0, 0.0, 0.25, 9.0]]), tensor([[0.1, 0.2, 0.4, 0.3]])
    assert RAINBOW.project(returns, probs, tensor([-1.0, 0, 1]))[0].tolist() == pytest.approx([0.1, 0.5, 0.4])


@given(st.integers(2, 101), st.integers(0, 999))
def test_the_projection_keeps_the_total_and_the_mean(count, seed):
    torch.manual_seed(seed)
    atoms, returns, probs = torch.linspace(-3, 5, count), torch.rand(4, 7) * 8 - 3, torch.randn(4, 7).softmax(1)
    projected = RAINBOW.project(returns, probs, atoms)
    torch.testing.assert_close(
        (projected.sum(1), projected @ atoms), (torch.ones(4), (returns * probs).sum(1)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("flags", ["", "--no-dueling --no-double-q --n-step 1 --prioritized-replay-alpha 0"])
def test_without_its_two_parts_it_is_the_dqn_script(flags):
    """M7 and M8, which that script is held to."""
    ours = RAINBOW.load(train(RAINBOW, f"{flags} --no-noisy --no-distributional --run-dir rainbow"))
    states = torch.randn(8, 4)
    torch.testing.assert_close(ours(states), DQN.load(train(DQN, flags))(states))


def test_extreme_logits_stay_finite():
    """M10."""
    args, network, target, replay = dqn_parts("--no-noisy --no-dueling --v-min -10 --v-max 10", script=RAINBOW)
    for net, sign in (network, 1), (target, -1):
        net.actions.bias.data = sign * torch.linspace(-1000, 1000, 51).repeat(2)
    batch = replay.sample(1)
    errors, metrics = RAINBOW.update(args, network, target, torch.optim.SGD(network.parameters(), 0), batch, 0)
    # The target is sure of the lowest atom, and the network's log-probabilities fall by 100 for each unit below 10.
    torch.testing.assert_close(errors, 100 * (10 - (batch.returns - 10 * batch.discounts)), atol=2, rtol=0)
    assert all(value.isfinite().all() for value in metrics.values())


def test_a_nan_in_the_distributional_loss_stops_the_run(capsys):
    """R11. The atoms bound any reward, so here the weights overflow."""
    assert main(RAINBOW, small(RAINBOW, "--learning-rate 1e30")) == 1
    assert "training diverged: losses/td_loss is nan" in capsys.readouterr().err
    assert not Path("run/model.pt").exists()


def test_noise_is_factorised_new_for_each_pass_and_absent_in_evaluation():
    layer, x = RAINBOW.NoisyDense(4, 3, sigma=0.5), torch.randn(6, 4)
    assert (layer.weight_sigma == 0.25).all() and (layer.bias_sigma == 0.25).all()
    torch.manual_seed(0)
    normal = torch.randn(7)
    noise_in, noise_out = (normal.sign() * normal.abs().sqrt()).split([4, 3])
    torch.manual_seed(0)
    expected = F.linear(x, layer.weight + 0.25 * noise_out.outer(noise_in), layer.bias + 0.25 * noise_out)
    torch.testing.assert_close(layer(x), expected)
    assert not torch.allclose(layer(x), expected)
    torch.testing.assert_close(layer.eval()(x), F.linear(x, layer.weight, layer.bias))


def test_the_target_network_has_noise_of_its_own(monkeypatch):
    differences, update = [], RAINBOW.update

    def watched(args, network, target, optimizer, batch, lr):
        differences.append((target(batch.obs) - target(batch.obs)).abs().max())
        return update(args, network, target, optimizer, batch, lr)

    monkeypatch.setattr(RAINBOW, "update", watched)
    train(RAINBOW, "--total-timesteps 120")
    assert min(differences) > 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--env-id PongNoFrameskip-v4", (0, 0, -10, 10)),
        ("--no-noisy", (1, 0.01, -100, 100)),
        ("--end-e 0.1 --v-min 0 --gamma 0.9", (0, 0.1, 0, 10)),
    ],
)
def test_epsilon_and_the_atoms_suit_the_noise_and_the_rewards(flags, expected):
    args = task_for(RAINBOW, flags).args
    assert (args.start_e, args.end_e, args.v_min, args.v_max) == expected


def test_returns_beyond_the_atoms_are_logged():
    assert column(train(RAINBOW, "--v-min -1 --v-max 0.5"), "charts/clipped_mass")[-1] > 0.9


def test_it_learns_the_distribution_of_returns():
    """One action pays 1. The other pays 0 or 4, at even odds."""
    flags = "--env-id user_tasks:Wager-v0 --v-min 0 --v-max 4 --num-atoms 5 --prioritized-replay-alpha 0"
    folder = train(RAINBOW, f"{QUICK[RAINBOW]} {flags} --eval-episodes 20")
    probs = RAINBOW.load(folder).logits(torch.zeros(1, 2)).softmax(2)
    assert probs.ravel().tolist() == pytest.approx([0, 1, 0, 0, 0, 0.5, 0, 0, 0, 0.5], abs=0.06)
    assert set(read(folder)["eval_returns"]) == {0, 4}
