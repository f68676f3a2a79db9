"""The real emulator. These also pin the behaviour of ale-py that the scores depend on."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import A2C, DQN, ROOT, column, each, first_in_ci, make_envs, read, task_for, train

from benchmark.games import SETS, atari_game
from common.envs import atari, vector
from common.run.evaluate import evaluate

NOOP, FIRE = torch.tensor([0]), torch.tensor([1])
NO_NOOPS = """--env-kwargs '{"noop_max": 0, "use_fire_reset": false}'"""


def frame_number(envs):
    return envs.backend.ale.reset(options={"reset_mask": np.array([False])})[1]["episode_frame_number"].item()


def test_three_lives_are_one_episode_with_one_unclipped_return():
    """F2, on a real game: Space Invaders has three lives and pays 5 to 30 points a hit."""
    envs, steps = make_envs("--env-id SpaceInvadersNoFrameskip-v4"), []
    envs.reset()
    while not steps or not steps[-1].episodes:
        steps.append(envs.step(FIRE))
    rewards, endings = zip(*(A2C.learning_signal(envs.task.args, timestep) for timestep in steps), strict=True)
    assert (sum(endings), sum(step.terminated for step in steps), sum(step.episode_start for step in steps)) == (
        3,
        1,
        1,
    )
    assert {reward.item() for reward in rewards} == {0, 1}
    score = sum(timestep.reward.item() for timestep in steps)
    assert [episode[:4] for episode in steps[-1].episodes] == [(0, score, len(steps), False)]
    assert (steps[-1].episodes[0].info["lives"], steps[-1].info["lives"]) == (0, 3)
    assert score >= 5 * sum(rewards)


@each()
def test_scripts_log_whole_unclipped_episodes(script):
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

        def play(self, timestep):
            self.steps += 1
            return NOOP

    agent = Idle()
    evaluation = evaluate(agent, task_for(A2C, "--env-id BreakoutNoFrameskip-v4 --eval-episodes 1"), 1, tmp_path)
    assert [episode[1:4:2] for episode in evaluation.episodes] == [(0, True)]
    assert 108_000 - 34 <= agent.steps * 4 <= 108_000


@pytest.mark.parametrize(
    ("env_id", "sticky"), [("PongNoFrameskip-v4", False), ("ALE/Pong-v5", True), ("PongDeterministic-v4", False)]
)
def test_a_step_is_four_frames_and_stickiness_follows_the_id(env_id, sticky):
    """F4."""
    ends = []
    for seed in (1, 2):
        envs = make_envs(f"--env-id {env_id} --seed {seed} {NO_NOOPS}")
        envs.reset()
        start = frame_number(envs)
        ends.append(torch.cat([envs.step(torch.tensor([2 + step % 2])).obs.image for step in range(100)]))
        assert frame_number(envs) - start == 400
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
    ours = make_envs(f"--env-id SpaceInvadersNoFrameskip-v4 --max-episode-steps 200 {NO_NOOPS} {flags}")
    assert ours.task.in_cpp
    theirs = gym.wrappers.AtariPreprocessing(gym.make("SpaceInvadersNoFrameskip-v4"), noop_max=0, **options)
    theirs = gym.wrappers.FrameStackObservation(theirs, 4, padding_type="zero")
    assert np.array_equal(ours.reset().obs.image.squeeze(), theirs.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(6, size=200):
        timestep, (stack, reward, *_) = ours.step(torch.tensor([action])), theirs.step(action)
        assert np.array_equal(timestep.final_obs.image.squeeze(), stack)
        assert timestep.reward == reward
    assert timestep.truncated and not timestep.terminated and timestep.episodes[0].episodic_return > 0
    assert not timestep.obs.image[0, :3].any()


def test_one_episode_end_leaves_the_others_as_they_were():
    task = task_for(A2C, "--env-id ALE/Breakout-v5")
    together, alone = vector.Envs(task, np.array([5, 6]), cores=2), vector.Envs(task, np.array([6]))
    together.reset(), alone.reset()
    ended = 0
    for step in range(400):
        action = (1, 2, 1, 3, 0)[step // 9 % 5] if step > 60 else 0
        timestep = together.step(torch.tensor([1, action]))
        ended += timestep.episode_start.tolist() == [True, False]
        assert torch.equal(timestep.obs.image[1:], alone.step(torch.tensor([action])).obs.image)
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


@first_in_ci("part", 0, 1)
def test_every_game_starts_and_steps(part):
    """The usual 57 have a test of their own, below."""
    ids = sorted(name for name in gym.registry if name.startswith("ALE/"))
    assert len(ids) > 100
    for env_id in [name for name in ids if atari_game(name) not in SETS["atari57"]][part::2]:
        task = task_for(A2C, f"--env-id {env_id}")
        envs = vector.Envs(task, vector.seeds(1, 0))
        envs.reset()
        for action in range(task.num_actions):
            timestep = envs.step(torch.tensor([action]))
        assert timestep.obs.image.shape == (1, 4, 84, 84, 1), env_id


def starts(envs, count):
    """The frames that each of so many episodes has used before its first observation."""
    first = envs.task.atari_options["first_frame"]
    return [envs.reset().info["episode_frame_number"].item() - first for _ in range(count)]


@pytest.mark.parametrize("game", ["Pong", "Berzerk"])  # Berzerk spends 20 frames on its own start
@pytest.mark.parametrize("options", ["", ', "difficulty": 0'], ids=["ale-py", "gymnasium"])
def test_no_ops_number_from_one_to_the_most(game, options):
    envs = make_envs(f"""--env-id {game}NoFrameskip-v4 --env-kwargs '{{"noop_max": 3{options}}}'""")
    assert envs.task.in_cpp != bool(options)
    assert set(starts(envs, 20)) == {1, 2, 3}


def test_a_v5_id_that_ignores_lives_is_dopamines_protocol():
    envs = make_envs("--env-id ALE/NameThisGame-v5 --no-terminal-on-life-loss")
    assert starts(envs, 5) == [0] * 5
    dopamine = {"sticky_actions": 0.25, "noop_max": 0, "fire_at_reset": False, "terminal_on_life_loss": False}
    assert envs.task.protocol().items() >= (dopamine | {"max_episode_steps": 27_000, "frame_skip": 4}).items()


def test_fire_at_reset_comes_after_the_no_ops():
    """Before them, as in ale-py's own start, Breakout has one serve."""

    def serves(options):
        envs = make_envs(f"""--env-id BreakoutNoFrameskip-v4 --env-kwargs '{{"use_fire_reset": true{options}}}'""")
        directions = set()
        for _ in range(20):
            envs.reset()
            last_seen = 0
            while not (timestep := envs.step(NOOP)).life_lost:
                ball = timestep.obs.image[0, -1, 45:74, 6:78].nonzero()
                last_seen = ball[0, 1].item() if len(ball) else last_seen
            directions.add(last_seen // 4)
        return len(directions)

    assert serves("") > serves(', "noop_min": 0') == 1


@first_in_ci("part", 0, 1, 2)
def test_both_emulator_paths_agree_on_all_57_games(part):
    """ale-py's vector environment beside Gymnasium's own, which a wrapper or a mode needs."""
    games = [row.split(",")[0] for row in (ROOT / "benchmark/scores/human_random.csv").read_text().split()[1:]]
    assert len(games) == 57
    for game in games[part::3]:
        task = task_for(A2C, f"--env-id {game}NoFrameskip-v4 --max-episode-steps 25 {NO_NOOPS}")
        both = [vector.Envs(task, np.array([1]))]
        task.in_cpp = False
        both.append(vector.Envs(task, np.array([1])))
        cpp, python = (envs.reset() for envs in both)
        for actions in torch.randint(task.num_actions, (40, 1), generator=torch.Generator().manual_seed(0)):
            if cpp.episode_start:
                assert cpp.info["episode_frame_number"] == task.atari_options["first_frame"], game
            assert torch.equal(cpp.obs.image, python.obs.image), game
            cpp, python = (envs.step(actions) for envs in both)
            for name in ("reward", "terminated", "truncated", "life_lost"):
                assert getattr(cpp, name) == getattr(python, name), game
