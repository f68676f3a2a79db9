"""Known values and best policies of tiny tasks, learnt through the real `train`."""

import pytest
import torch
from helpers import A2C, A3C, ADQN, DQN, PPO, Q_LEARNING, RAINBOW, REPLAYING, column, each, read, train

QUICK = {
    DQN: "--learning-rate 3e-3 --anneal-lr --total-timesteps 5000 --target-network-frequency 40 --end-e 0.3",
    A2C: "--learning-rate 5e-3 --anneal-lr --optimizer-decay 0.9 --total-timesteps 16000 --num-envs 8",
    ADQN: "--learning-rate 2e-3 --total-timesteps 16000 --num-envs 8 --target-network-frequency 200 --end-e 0.3",
    A3C: "--learning-rate 2e-3 --total-timesteps 16000 --num-envs 8",
    PPO: "--learning-rate 5e-3 --total-timesteps 12800 --num-envs 16 --num-steps 10 --clip-coef 0.3",
}
QUICK[RAINBOW] = f"{QUICK[DQN]} --total-timesteps 3000 --learning-rate 1e-2"


def learn(script, extra, states=1):
    """The learnt Q-values, or values, of the first few states; and the run's folder."""
    folder = train(script, f"{QUICK[script]} --gamma 0.9 {extra}")
    with torch.no_grad():
        output = script.load(folder)(torch.arange(states))
    return (output if script in REPLAYING else output[0 if script is ADQN else 1]).ravel().tolist(), folder


@each()
def test_time_limit_still_bootstraps(script):
    """M3."""
    values, _ = learn(script, "--env-id probes:Constant-v0 --max-episode-steps 8")
    assert values == pytest.approx([10] * len(values), abs=0.3)


@each()
def test_it_bootstraps_from_the_true_last_observation(script):
    values, _ = learn(script, "--env-id probes:Cutoff-v0", states=2)
    assert values == pytest.approx([0.9, 0.9, 1, 1] if script in Q_LEARNING else [0.9, 1], abs=0.03)


@pytest.mark.parametrize("extra", ["", "--no-dueling --no-double-q --prioritized-replay-alpha 0", "--tau 0.2"])
def test_dqn_learns_the_optimal_q_values(extra):
    values, _ = learn(DQN, f"--env-id probes:Chain-v0 --n-step 1 {extra}", states=2)
    assert values == pytest.approx([0.2, 0.9, 1, 0], abs=0.03)


def test_advantage_learning_keeps_the_best_values_and_widens_the_gaps():
    """At 0.5 a gap of 0.7 would double, but a target is lowered by no more than 0.5 x 1."""
    values, _ = learn(DQN, "--env-id probes:Chain-v0 --n-step 1 --advantage-learning 0.5", states=2)
    assert values == pytest.approx([-0.3, 0.9, 1, -0.5], abs=0.03)


def test_asynchronous_q_learns_the_optimal_q_values():
    values, _ = learn(ADQN, "--env-id probes:Chain-v0 --num-steps 1 --total-timesteps 8000", states=2)
    assert values == pytest.approx([0.2, 0.9, 1, 0], abs=0.03)


@pytest.mark.parametrize(
    ("script", "extra"),
    [(A2C, ""), (A2C, "--noisy --ent-coef 0"), (A3C, ""), (PPO, "")],
    ids=["a2c", "noisy", "a3c", "ppo"],
)
def test_actor_critics_learn_the_optimal_policy_and_its_values(script, extra):
    values, folder = learn(script, f"--env-id probes:Chain-v0 --eval-episodes 10 --eval-greedy {extra}", states=2)
    assert values == pytest.approx([0.9, 1], abs=0.05)
    assert read(folder)["eval_returns"] == [1] * 10


@each(A2C, A3C)
def test_a_policy_becomes_sure_as_the_entropy_bonus_is_annealed(script):
    """A constant bonus of this size holds the entropy near 0.6."""
    flags = "--env-id probes:Chain-v0 --ent-coef 1 --anneal-entropy --no-anneal-lr --total-timesteps 6000"
    entropies = column(train(script, f"{QUICK[script]} {flags}"), "losses/entropy")
    assert entropies[0] > 0.5 and entropies[-1] < 0.15


def test_a_negative_reward_scale_minimises_a_cost():
    _, folder = learn(A2C, "--env-id probes:Chain-v0 --reward-scale -1 --eval-episodes 10 --eval-greedy")
    assert read(folder)["eval_returns"] == [0] * 10
    assert set(column(folder, "charts/episodic_return")) == {0, 0.2, 1}


def test_scaled_rewards_are_learnt_whatever_their_size():
    (value,), _ = learn(
        A2C, """--env-id probes:Constant-v0 --env-kwargs '{"reward": 1e4, "length": 2}' --norm-rewards --gae-lambda 0"""
    )
    assert value == pytest.approx((1 / 0.55) / 0.45, rel=0.1)  # returns are 1 and 1.9
