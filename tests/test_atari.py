"""The real emulator. These also pin the behaviour of ale-py that the scores depend on."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import A2C, DQN, column, each, make_envs, read, task_for, train

from common import atari, envs
from common.evaluate import evaluate

NOOP, FIRE = torch.tensor([0]), torch.tensor([1])
NO_NOOPS = """--env-kwargs '{"noop_max": 0, "use_fire_reset": false}'"""


def frame_number(games):
    return games.backend.ale.reset(options={"reset_mask": np.array([False])})[1]["episode_frame_number"].item()


def test_a_game_of_three_lives_is_one_unclipped_score():
    """F2, on a real game: Space Invaders has three lives and pays 5 to 30 points a hit."""
    games, steps = make_envs("--env-id SpaceInvadersNoFrameskip-v4"), []
    raw = make_envs("--env-id SpaceInvadersNoFrameskip-v4 --no-clip-rewards --no-terminal-on-life-loss")
    games.reset(), raw.reset()
    while not steps or not steps[-1][0].games:
        steps.append((games.step(FIRE), raw.step(FIRE)))
    assert sum(ours.terminated.item() for ours, _ in steps) == 3
    assert sum(ours.first.item() for ours, _ in steps) == sum(other.terminated.item() for _, other in steps) == 1
    assert {ours.reward.item() for ours, _ in steps} == {0, 1}
    score = sum(other.reward.item() for _, other in steps)
    assert steps[-1][0].games == [(0, score, len(steps))]
    assert score >= 5 * sum(ours.reward.item() for ours, _ in steps)


@each()
def test_scripts_log_whole_unclipped_games(script):
    """F2, through each script."""
    flags = "--env-id SpaceInvadersNoFrameskip-v4 --network thin --frame-size 36 --num-envs 1 --total-timesteps 1100"
    folder = train(script, flags)
    assert min(column(folder, "charts/episodic_length")) > 250  # no life lasts that long at first
    assert all(score % 5 == 0 and score > 0 for score in column(folder, "charts/episodic_return"))
    assert len(column(folder, "charts/episodic_return")) <= 3


def test_a_policy_that_never_fires_is_cut_at_the_frame_cap(tmp_path):
    """F3."""

    class Idle(torch.nn.Module):
        steps = 0

        def policy(self):
            return self.play, "idle"

        def play(self, obs, first):
            self.steps += 1
            return NOOP

    agent = Idle()
    evaluation = evaluate(agent, task_for(A2C, "--env-id BreakoutNoFrameskip-v4 --eval-episodes 1"), 1, tmp_path)
    assert evaluation.returns == [0]
    assert 108_000 - 34 <= agent.steps * 4 <= 108_000


@pytest.mark.parametrize(
    ("env_id", "sticky"), [("PongNoFrameskip-v4", False), ("ALE/Pong-v5", True), ("PongDeterministic-v4", False)]
)
def test_a_step_is_four_frames_and_stickiness_follows_the_id(env_id, sticky):
    """F4."""
    ends = []
    for seed in (1, 2):
        games = make_envs(f"--env-id {env_id} --seed {seed} {NO_NOOPS}")
        games.reset()
        start = frame_number(games)
        ends.append(torch.cat([games.step(torch.tensor([2 + step % 2])).obs.image for step in range(100)]))
        assert frame_number(games) - start == 400
    assert torch.equal(*ends) != sticky


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--no-grayscale --frame-size 64 --frame-skip 3", {"grayscale_obs": False, "screen_size": 64, "frame_skip": 3}),
    ],
)
def test_pixels_and_rewards_equal_gymnasiums(flags, options):
    """F5, through a truncation: its last observation is the true one."""
    ours = make_envs(
        f"--env-id SpaceInvadersNoFrameskip-v4 --no-clip-rewards --max-episode-steps 200 {NO_NOOPS} {flags}"
    )
    theirs = gym.wrappers.AtariPreprocessing(gym.make("SpaceInvadersNoFrameskip-v4"), noop_max=0, **options)
    theirs = gym.wrappers.FrameStackObservation(theirs, 4, padding_type="zero")
    assert np.array_equal(ours.reset().obs.image.squeeze(), theirs.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(6, size=200):
        now, (stack, reward, *_) = ours.step(torch.tensor([action])), theirs.step(action)
        assert np.array_equal(now.last_obs.image.squeeze(), stack)
        assert now.reward == reward
    assert now.truncated and not now.terminated and now.games[0].score > 0
    assert not now.obs.image[0, :3].any()


def test_one_games_end_leaves_the_others_as_they_were():
    task = task_for(A2C, "--env-id ALE/Breakout-v5")
    together, alone = envs.Envs(task, np.array([5, 6]), cores=2), envs.Envs(task, np.array([6]))
    together.reset(), alone.reset()
    ended = 0
    for step in range(400):
        action = (1, 2, 1, 3, 0)[step // 9 % 5] if step > 60 else 0
        now = together.step(torch.tensor([1, action]))
        ended += now.first.tolist() == [True, False]
        assert torch.equal(now.obs.image[1:], alone.step(torch.tensor([action])).obs.image)
    assert ended > 1


def test_no_random_stream_is_shared(monkeypatch):
    """F6, with the seeds that really reach the emulators."""
    used, reset = [], atari.AtariVectorEnv.reset

    def spy(self, *, seed=None, options=None):
        used.extend([] if seed is None else seed.tolist())
        return reset(self, seed=seed, options=options)

    monkeypatch.setattr(atari.AtariVectorEnv, "reset", spy)
    for seed, stop in ((1, 8), (1, 16), (2, 8)):
        flags = f"--env-id ALE/Pong-v5 --max-episode-steps 2 --eval-episodes {4 * (stop == 8)} --stop-at {stop}"
        train(DQN, f"{flags} --seed {seed} --run-dir run{seed}")
    assert len(set(used)) == len(used) == 20
    assert read("run2")["protocol"]["sticky_actions"] == 0.25


@pytest.mark.parametrize("part", range(4))
def test_every_game_starts_and_steps(part):
    ids = sorted(name for name in gym.registry if name.startswith("ALE/"))
    assert len(ids) > 100
    for env_id in ids[part::4]:
        task = task_for(A2C, f"--env-id {env_id}")
        games = envs.Envs(task, envs.seeds(1, 0))
        games.reset()
        for action in range(task.num_actions):
            now = games.step(torch.tensor([action]))
        assert now.obs.image.shape == (1, 4, 84, 84, 1), env_id
