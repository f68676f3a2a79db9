import itertools

import numpy as np
import pytest
import torch
from helpers import DQN, add, checkpoints, load, same, task_for, train
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from common import Obs
from common.envs.vector import Envs, Episode, TimeStep, seeds
from common.run.checkpoint import Checkpoints
from dqn_per_nstep import ForgetfulReplay, Priorities, Replay, export

CPU = torch.device("cpu")


def filled(extra, steps):
    task = task_for(DQN, f"--num-envs 1 {extra}")
    envs, replay = Envs(task, seeds(1, 0)), Replay(task.args, task, CPU)
    replay.start(envs.reset())
    for _ in range(steps):
        add(replay, torch.tensor([1]), envs.step(torch.tensor([1])))
    return replay


@pytest.mark.parametrize(("truncate", "discounts"), [("false", [0.125, 0, 0, 0]), ("true", [0.125, 0.125, 0.25, 0.5])])
def test_n_step_returns_flush_at_the_end_of_an_episode(truncate, discounts):
    """M1."""
    data = export(filled(f"""--env-id probes:Doubling-v0 --env-kwargs '{{"truncate": {truncate}}}' --gamma 0.5""", 8))
    assert data["returns"].tolist() == [3, 6, 8, 8] * 2
    assert data["discounts"].tolist() == discounts * 2
    assert data["vectors"][data["obs"]].ravel().tolist() == [0, 1, 2, 3] * 2
    bootstrapped = data["vectors"][data["next_obs"]].ravel()[data["discounts"] > 0]
    assert bootstrapped.tolist() == ([3, 4, 4, 4] if truncate == "true" else [3]) * 2


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_draws_follow_the_priorities(alpha):
    """M5."""
    torch.manual_seed(0)
    replay = filled(f"--env-id probes:Constant-v0 --n-step 1 --batch-size 100 --prioritized-replay-alpha {alpha}", 37)
    errors = torch.rand(37) * 5 + 0.1
    replay.reprioritize(torch.arange(37), -errors)
    batches = [replay.sample(0.7) for _ in range(1000)]
    counts = torch.cat([batch.slots for batch in batches]).bincount()
    chances = (errors.double() + 1e-6) ** alpha
    chances /= chances.sum()
    assert stats.chisquare(counts, chances * 100_000).pvalue > 0.01
    weights = (37 * chances[batches[0].slots]) ** -0.7
    assert torch.allclose(batches[0].weights.double(), weights / weights.max())
    assert alpha or (batches[0].weights == 1).all()


def test_single_draws_are_independent_and_proportional():
    torch.manual_seed(0)
    priorities = Priorities(7)
    priorities.set(np.arange(7), np.arange(1, 8))
    counts = np.bincount([priorities.sample(1).item() for _ in range(5600)])
    assert stats.chisquare(counts, np.arange(1, 8) * 200).pvalue > 0.01


def test_sums_do_not_drift_and_no_empty_slot_is_drawn():
    """M6."""
    torch.manual_seed(0)
    priorities = Priorities(10_007)
    for _ in range(1000):
        priorities.set(torch.randperm(6001)[:1000].numpy(), 10 ** (torch.rand(1000).double().numpy() * 12 - 6))
        assert (priorities.slots[priorities.sample(64)] > 0).all()
    assert priorities.sums.sum().item() == pytest.approx(priorities.slots.sum().item(), rel=1e-13)
    priorities.set(np.arange(6001), 1e-6)
    priorities.sample(1)
    # Running totals would keep the rounding errors of the large ones.
    assert priorities.sums.sum().item() == pytest.approx(6001e-6, rel=1e-12)


@given(
    st.lists(st.sampled_from([0, 0, 1e-12, 0.1, 3, 1e12]), min_size=1, max_size=40).filter(any),
    st.sampled_from([0, 1 - 2**-53]),
    st.sampled_from([40, 1000, 100_000]),
)
def test_the_most_extreme_draws_find_a_transition(monkeypatch, values, draw, size):
    monkeypatch.setattr(torch, "rand", lambda count, dtype: torch.full([count], draw, dtype=dtype))
    priorities = Priorities(size)
    priorities.set(np.arange(len(values)), np.array(values))
    assert (priorities.slots[priorities.sample(8)] > 0).all()


def test_new_transitions_get_the_largest_priority_so_far():
    task = task_for(DQN, "--num-envs 1 --n-step 1")
    envs, replay, action = Envs(task, seeds(1, 0)), Replay(task.args, task, CPU), torch.tensor([0])
    replay.start(envs.reset())
    add(replay, action, envs.step(action))
    for error in (9.0, 0.25):
        replay.reprioritize(action, torch.tensor([error]))
    add(replay, action, envs.step(action))
    assert replay.priorities.slots[:3].tolist() == pytest.approx([0.5, 3, 0], abs=1e-5)


class World:
    """Random frames and endings, and a naive record of every transition as whole stacks. Each action is unique."""

    def __init__(self, args, seed, end_chance):
        self.args, self.random, self.end_chance = args, np.random.default_rng(seed), end_chance
        self.actions, self.transitions = itertools.count(), {}
        self.episodes = [[] for _ in range(args.num_envs)]

    def push(self, stack=None):
        frame = self.random.integers(1, 256, (1, 2, 2, 1), np.uint8)
        return np.concatenate(
            [np.zeros((self.args.frame_stack - 1, 2, 2, 1), np.uint8) if stack is None else stack[1:], frame]
        )

    def obs(self, stacks):
        images = torch.from_numpy(np.stack(stacks))
        return Obs(images, torch.zeros(*images.shape[:2], 0))

    def reset(self):
        self.episodes = [[] for _ in self.episodes]
        self.stacks = [self.push() for _ in self.episodes]
        return TimeStep(self.obs(self.stacks), *[None] * 9, [])

    def step(self):
        outcomes, last = [], []
        for env, episode in enumerate(self.episodes):
            ending = self.random.choice(["over", "time", "life"]) if self.random.random() < self.end_chance else None
            action, reward = next(self.actions), float(self.random.choice([-1, 0, 0, 0, 2]))
            terminated, first = ending in ("over", "life"), ending in ("over", "time")
            last.append(self.push(self.stacks[env]))
            episode.append((self.stacks[env], action, reward))
            for start in range(max(0, len(episode) - self.args.n_step), len(episode)):
                rewards = [reward for *_, reward in episode[start:]]
                payoff = sum(0.5**k * r for k, r in enumerate(rewards)), 0 if terminated else 0.5 ** len(rewards)
                self.transitions[episode[start][1]] = episode[start][0], *payoff, None if ending == "over" else last[-1]
            if ending:
                episode.clear()
            self.stacks[env] = self.push() if first else last[-1]
            outcomes.append((action, reward, terminated, ending == "time", first))
        actions, rewards, terminated, _, starts = map(torch.tensor, zip(*outcomes, strict=True))
        episodes = [Episode(env, 0, 0, False, {}) for env, outcome in enumerate(outcomes) if outcome[-1]]
        timestep = TimeStep(self.obs(self.stacks), *[None] * 6, starts, self.obs(last), None, episodes)
        return actions, rewards, terminated, timestep

    def check(self, batch):
        for i, action in enumerate(batch.actions.tolist()):
            stack, n_step_return, discount, next_stack = self.transitions[action]
            assert np.array_equal(batch.obs.image[i], stack)
            assert (batch.returns[i], batch.discounts[i]) == (n_step_return, discount)
            assert next_stack is None or np.array_equal(batch.next_obs.image[i], next_stack)


def world_and_task(num_envs, stack, n_step, spare_room, keep, seed, end_chance):
    size = max(16, num_envs * (stack + n_step) * (stack + 1)) + spare_room
    task = task_for(
        DQN,
        f"""--env-id probes:Any-v0 --env-kwargs '{{"space": "grey"}}' --frame-size 2 --gamma 0.5 --batch-size 16
            --total-timesteps 1e5
        --num-envs {num_envs} --frame-stack {stack} --n-step {n_step} --buffer-size {size}
        --keep-positive {keep[0]} --keep-negative {keep[1]}""",
    )
    torch.manual_seed(seed)
    return World(task.args, seed, end_chance), task


def replay_for(task):
    return (ForgetfulReplay if task.args.keep_positive else Replay)(task.args, task, CPU)


WORLDS = st.builds(
    dict,
    num_envs=st.integers(1, 3),
    stack=st.sampled_from([1, 3, 4]),
    n_step=st.sampled_from([1, 3, 5]),
    spare_room=st.integers(0, 9),
    keep=st.sampled_from([(0, 0), (0, 0), (0.7, 0.4), (0.98, 0.9)]),
    seed=st.integers(0, 1000),
    end_chance=st.sampled_from([0.03, 0.3, 1]),
)


@given(WORLDS)
def test_sampled_stacks_are_what_the_agent_saw(settings):
    """F1, with and without prioritized forgetting."""
    world, task = world_and_task(**settings)
    replay = replay_for(task)
    replay.start(world.reset())
    stored = set()
    for step in range(150):
        replay.add(*world.step())
        stored.update(export(replay)["actions"].tolist())
        if step >= task.args.n_step:
            world.check(replay.sample(1.0))
    assert replay.count > replay.size
    if task.args.keep_positive:  # a slot is pinned only for a transition that is there
        assert replay.pinned <= set(replay.frame_slots[replay.priorities.slots[: replay.size] > 0].ravel().tolist())
    if not task.args.keep_positive:  # none was lost on the way in
        assert stored == set(world.transitions) - {
            action for window in replay.n_step_buffers for _, action, _ in window
        }


@given(WORLDS, st.integers(1, 40))
def test_a_saved_buffer_comes_back_whole_and_goes_on(tmp_path_factory, settings, steps_between_saves):
    world, task = world_and_task(**settings)
    folder = tmp_path_factory.mktemp("run")
    replay, saver = replay_for(task), Checkpoints(folder, keep=2)
    replay.start(world.reset())
    for save in range(1, 7):
        for _ in range(steps_between_saves):
            replay.add(*world.step())
        saver.save(save, {"replay": replay.state_dict()}, replay)
        if save % 2 == 0:
            before, replay, saver = replay, replay_for(task), Checkpoints(folder, keep=2)
            replay.load_state_dict(saver.load(replay)["replay"])
            assert same(replay.state_dict(), before.state_dict())
            assert torch.equal(replay.frames.image[: replay.count], before.frames.image[: before.count])
            if before.priorities.slots.any():
                draws = [torch.manual_seed(0) and each.priorities.sample(16) for each in (replay, before)]
                assert np.array_equal(*draws)
            replay.start(world.reset())  # the naive record already has the waiting steps as truncations
            for _ in range(10):
                world.check(replay.sample(1.0))


def test_rewarded_transitions_stay_with_the_given_chances():
    world, task = world_and_task(1, 1, 1, 4000, (0.7, 0.4), 0, 0)
    replay = replay_for(task)
    replay.start(world.reset())
    while replay.count < replay.size:
        replay.add(*world.step())
    first_lap = export(replay)
    while replay.count < 2 * replay.size - 2:
        replay.add(*world.step())
    stayed = np.isin(first_lap["actions"], export(replay)["actions"])
    shares = [stayed[np.sign(first_lap["returns"]) == sign].mean() for sign in (1, -1, 0)]
    assert shares == pytest.approx([0.7, 0.4, 0], abs=0.05)


def test_exported_replay_is_read_by_numpy_alone():
    """Asked for after the run has finished, which is when people think of it."""
    flags = "--env-id probes:Doubling-v0 --n-step 1 --gamma 0.5 --total-timesteps 160"
    train(DQN, flags)
    folder = train(DQN, f"{flags} --export-replay")
    with np.load(folder / "replay.npz", allow_pickle=False) as data:
        steps = data["vectors"][data["obs"]].ravel()
        assert len(steps) == 160
        assert np.array_equal(data["returns"], 2**steps)
        assert np.array_equal(data["discounts"], 0.5 * (steps < 3))
        assert np.array_equal(data["vectors"][data["next_obs"]].ravel()[steps < 3], steps[steps < 3] + 1)


def test_each_frame_is_written_to_disk_once():
    folder = train(DQN, "--total-timesteps 1000 --checkpoint-frequency 100")
    spans = sorted(tuple(map(int, path.stem.split("-")[1:])) for path in folder.glob("checkpoints/*.zst"))
    assert [start for start, _ in spans] == [0, *(stop for _, stop in spans[:-1])]
    assert spans[-1][1] == load(checkpoints(folder)[-1])["replay"]["host"]["count"]
