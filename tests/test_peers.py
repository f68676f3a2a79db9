"""From equal weights and an equal batch, our losses and gradients equal those of Stable-Baselines3 and PFRL."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import A2C, DQN, PPO, RAINBOW, add, task_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from common import Obs
from common.envs.vector import Envs, seeds

STEPS, ENVS = 8, 4
CPU = torch.device("cpu")


@pytest.fixture
def pfrl():
    import pfrl

    return pfrl


def frozen(network):
    return torch.optim.SGD(network.parameters(), 0)


def assert_equal_gradients(ours, theirs):
    for our, their in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (our.grad - their.grad).norm() < 1e-4 * their.grad.norm()


class Screens(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(4)


def beside_sb3(script, flags, **options):
    """Our network, the library's model with the same weights, and a rollout of noise with terminations in it."""
    import stable_baselines3 as sb3

    task = task_for(script, f"--env-id BreakoutNoFrameskip-v4 --hidden-size 512 --max-grad-norm inf {flags}")
    options |= {"n_steps": STEPS, "learning_rate": 0, "max_grad_norm": math.inf, "gae_lambda": 0.95, "ent_coef": 0.01}
    envs = sb3.common.vec_env.DummyVecEnv([Screens] * ENVS)
    model = (sb3.PPO if script is PPO else sb3.A2C)("CnnPolicy", envs, device="cpu", seed=0, **options)
    model.set_logger(sb3.common.logger.Logger(None, []))
    network = script.ActorCritic(task.args, task)
    nn.init.normal_(network.actor.weight, std=0.1)
    for ours, theirs in zip(network.parameters(), model.policy.parameters(), strict=True):
        theirs.data.copy_(ours)

    frames = torch.randint(256, (STEPS + 1, ENVS, 4, 84, 84, 1), dtype=torch.uint8)
    obs, shape = Obs(frames, torch.zeros(STEPS + 1, ENVS, 4, 0)), (STEPS, ENVS)
    columns = {"obs": obs[:-1], "actions": torch.randint(4, shape), "rewards": torch.randn(shape)}
    columns |= {"terminated": torch.rand(shape) < 0.2, "truncated": torch.zeros(shape, dtype=bool)}
    return task.args, network, model, columns | {"final_values": torch.zeros(shape)}, obs[-1]


def train_sb3(model, rollout, values, log_probs, bootstrap):
    """It computes its own advantages."""
    starts = rollout.terminated.roll(1, dims=0)
    for step in zip(
        rollout.obs.image[..., 0], rollout.actions, rollout.rewards, starts, values, log_probs, strict=True
    ):
        model.rollout_buffer.add(*(part.numpy() for part in step[:4]), *step[4:])
    model.rollout_buffer.compute_returns_and_advantage(bootstrap, rollout.terminated[-1].numpy())
    model.train()
    return model.logger.name_to_value


@pytest.mark.parametrize("norm_adv", [False, True])
@pytest.mark.parametrize("clip_vloss", [False, True])
def test_ppo_is_stable_baselines3s(norm_adv, clip_vloss):
    """Its value loss has no factor of a half. It always takes the clipped value, which here is always the worse one."""
    options = {"batch_size": STEPS * ENVS, "n_epochs": 1, "clip_range": 0.1, "vf_coef": 0.25}
    options |= {"normalize_advantage": norm_adv, "clip_range_vf": 0.1 if clip_vloss else None}
    args, network, model, columns, _ = beside_sb3(PPO, f"--norm-adv={norm_adv} --clip-vloss={clip_vloss}", **options)
    with torch.no_grad():
        logits, values = (part.unflatten(0, (STEPS, ENVS)) for part in network(columns["obs"].flatten(0, 1)))
    log_probs = logits.log_softmax(2).gather(2, columns["actions"][..., None])[..., 0] + 0.15 * torch.randn_like(values)
    columns["rewards"] = columns["rewards"].abs() + 5 if clip_vloss else columns["rewards"]
    rollout = PPO.Rollout(**columns, log_probs=log_probs, values=values - 0.2 * torch.rand_like(values))
    bootstrap = torch.rand(ENVS)
    advantages = PPO.gae(rollout, rollout.values, bootstrap, args.gamma, args.gae_lambda)
    parts = rollout.obs, rollout.actions, rollout.log_probs, rollout.values, advantages

    ours = PPO.update(args, network, frozen(network), PPO.Batch._make(part.flatten(0, 1) for part in parts), 0.0)
    theirs = train_sb3(model, rollout, rollout.values, log_probs, bootstrap)
    loss = ours["losses/policy_loss"] + 0.5 * ours["losses/value_loss"] - 0.01 * ours["losses/entropy"]
    assert loss.item() == pytest.approx(theirs["train/loss"], rel=1e-4)
    assert ours["losses/approx_kl"].item() == pytest.approx(theirs["train/approx_kl"], rel=1e-4)
    assert 0.2 < ours["losses/clipfrac"].item() == theirs["train/clip_fraction"] < 0.8
    assert_equal_gradients(network, model.policy)


def test_a2c_is_stable_baselines3s():
    args, network, model, columns, next_obs = beside_sb3(A2C, "", vf_coef=0.25)
    rollout = A2C.Rollout(**columns, features=torch.zeros(0))
    with torch.no_grad():
        values = model.policy.predict_values(rollout.obs.image.flatten(0, 1)[..., 0]).view(STEPS, ENVS)
        bootstrap = model.policy.predict_values(next_obs.image[..., 0])
    ours = A2C.update(args, network, frozen(network), rollout, next_obs, 0.0, args.ent_coef)
    theirs = train_sb3(model, rollout, values, torch.zeros_like(values), bootstrap)
    for name in ("policy_loss", "value_loss"):
        assert ours[f"losses/{name}"].item() == pytest.approx(theirs[f"train/{name}"], rel=1e-4)
    assert ours["losses/entropy"].item() == pytest.approx(-theirs["train/entropy_loss"], rel=1e-4)
    assert_equal_gradients(network, model.policy)


@pytest.mark.parametrize(
    ("script", "flags"), [(DQN, ""), (RAINBOW, "--no-noisy --no-distributional"), (RAINBOW, "--no-noisy --v-max 4")]
)
def test_the_prioritized_n_step_double_loss_is_pfrls(pfrl, script, flags):
    """Both buffers get the same steps, with terminations and truncations, and make their own transitions."""
    torch.manual_seed(0)
    task = task_for(script, f"--max-episode-steps 15 --max-grad-norm inf --gamma 0.9 --batch-size 64 {flags}")
    envs, replay = Envs(task, seeds(ENVS, 0)), script.Replay(task.args, task, CPU)
    buffer = pfrl.replay_buffers.ReplayBuffer(1000, num_steps=3)
    replay.start(timestep := envs.reset())
    for actions in torch.randint(2, (60, ENVS)):
        obs, timestep = timestep.obs.vector[:, 0].numpy().copy(), envs.step(actions)
        add(replay, actions, timestep)
        for env, final_obs in enumerate(timestep.final_obs.vector[:, 0].numpy().copy()):
            ended = timestep.terminated[env].item()
            buffer.append(obs[env], actions[env].item(), 1.0, final_obs, is_state_terminal=ended, env_id=env)
            if timestep.episode_start[env]:
                buffer.stop_current_episode(env_id=env)
    slots = torch.from_numpy(replay.priorities.slots.nonzero()[0])
    replay.reprioritize(slots, torch.rand(len(slots)))
    batch, by_state = replay.sample(0.7), {steps[0]["state"].tobytes(): steps for steps in buffer.memory}
    assert len(batch.discounts.unique()) == 4 and batch.weights.min() < 0.7
    drawn = [by_state[state.tobytes()] for state in batch.obs.vector[:, 0].numpy()]
    their_batch = pfrl.replay_buffer.batch_experiences(drawn, CPU, lambda x: x, 0.9) | {"weights": batch.weights}

    network, target = (script.QNetwork(task.args, task) for _ in range(2))
    distributional = getattr(task.args, "distributional", False)

    class Values(nn.Module):
        def __init__(self, ours):
            super().__init__()
            self.ours = copy.deepcopy(ours)

        def forward(self, states):
            if distributional:
                probs = self.ours.logits(states).softmax(2)
                return pfrl.action_value.DistributionalDiscreteActionValue(probs, torch.linspace(-10, 4, 51))
            return pfrl.action_value.DiscreteActionValue(self.ours(states))

    algorithm, errors = pfrl.agents.CategoricalDoubleDQN if distributional else pfrl.agents.DoubleDQN, []
    agent = algorithm(Values(network), None, buffer, 0.9, None, replay_start_size=100)
    agent.target_model = Values(target)
    loss = agent._compute_loss(their_batch, errors_out=errors)
    loss.backward()

    our_errors, metrics = script.update(task.args, network, target, frozen(network), batch, 0.0)
    assert_equal_gradients(network, agent.model)
    # Its categorical loss is the cross-entropy, which is the KL divergence plus the targets' entropy.
    entropies = torch.special.entr(agent._compute_target_values(their_batch).detach()).sum(1) if distributional else 0
    assert (our_errors.abs() + entropies).tolist() == pytest.approx(errors, abs=1e-4)
    assert (metrics["losses/td_loss"] + (batch.weights * entropies).mean()).item() == pytest.approx(loss.item(), 1e-4)


@given(
    st.integers(2, 60), st.floats(-20, 0), st.floats(0.5, 40), st.sampled_from([0, 0.5, 0.97, 1]), st.integers(0, 99)
)
def test_the_categorical_projection_is_pfrls(pfrl, count, lowest, width, discount, seed):
    """Rewards of 0 and of whole spacings land exactly on atoms."""
    torch.manual_seed(seed)
    atoms, probs = torch.linspace(lowest, lowest + width, count), torch.randn(6, count).softmax(1)
    rewards = torch.tensor([0, width / (count - 1), -1000, 1000, *torch.randn(2)])
    returns = rewards[:, None] + discount * atoms
    theirs = pfrl.agents.categorical_dqn._apply_categorical_projection(returns, probs, atoms)
    torch.testing.assert_close(RAINBOW.project(returns, probs, atoms), theirs, atol=2e-3, rtol=0)
