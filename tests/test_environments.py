"""Tasks that are not Atari: every kind of observation, ViZDoom, CarRacing, and slow tasks in processes."""

import importlib.util
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from helpers import (
    A2C,
    A3C,
    ADQN,
    DQN,
    PPO,
    RAINBOW,
    REPLAYING,
    ROOT,
    alive,
    column,
    command,
    commands,
    each,
    load,
    make_envs,
    read,
    run,
    same,
    started,
    task_for,
    train,
    wait_for_step,
    wait_until,
)
from hypothesis import given
from hypothesis import strategies as st

from common import Obs
from common.envs.inputs import Inputs
from common.envs.spaces import Layout
from common.envs.vector import as_obs

DOOM = "--env-id VizdoomBasic-v1 --frame-skip 4 --frame-size 42"
needs_doom, needs_car = (
    pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}") for name in ("vizdoom", "Box2D")
)
OPTIONS = {
    DQN: "--keep-positive 0.5 --temperature 0.1 --huber-delta inf",
    A2C: "--noisy --norm-rewards",
    ADQN: "--lstm",
    A3C: "--lstm",
    PPO: "--target-kl 0.01 --norm-rewards",
    RAINBOW: "--no-dueling",
}


def observing(space):
    return f"""--env-id probes:Any-v0 --env-kwargs '{{"space": "{space}"}}'"""


def seen(space, observation, **options):
    """An observation as the network's first layer gets it."""
    layout = Layout(space, **options)
    obs, inputs = as_obs(tuple(part[:, None] for part in layout.read([observation]))), Inputs(layout, 1, False, False)
    return obs.pixels()[0] / inputs.brightest if layout.images else None, inputs.vector(obs)[0]


@each()
@pytest.mark.parametrize(
    "task",
    [
        observing("discrete"),
        observing("table") + " --frame-stack 2",
        observing("colour"),
        observing("both") + " --frame-stack 3 --center-frames",
        pytest.param(DOOM + " --max-episode-steps 20", marks=needs_doom),
        pytest.param(
            "--env-id CarRacing-v3 --grayscale --frame-size 48 --max-episode-steps 20 --num-envs 2", marks=needs_car
        ),
    ],
    ids=["discrete", "vector", "colour", "both", "doom", "car"],
)
def test_each_script_trains_resumes_and_evaluates(script, task):
    network = script.PRESETS["fast"]["network"]
    flags = (
        f"{task} {OPTIONS[script]} --network {network} --total-timesteps 200 {'--batch-size 4' * (script in REPLAYING)}"
    )
    before = load(train(script, f"{flags} --stop-at 100") / "model.pt")
    folder = train(script, f"{flags} --eval-episodes 1")
    assert (read(folder)["global_step"], len(read(folder)["eval_returns"])) == (200, 1)
    assert not same(before, load(folder / "model.pt"))
    assert os.listdir() == ["run"]


@pytest.mark.parametrize(
    ("space", "image", "vector"),
    [
        ("scalar", (0, 0, 0), 1),
        ("counts", (0, 0, 0), 2),
        ("bits", (0, 0, 0), 6),
        ("colour", (160, 160, 3), 0),
        ("channels-first", (40, 50, 3), 0),
        ("grey", (48, 37, 1), 0),
        ("board", (7, 7, 10), 0),
        ("depth", (20, 20, 1), 0),
        ("stacked", (36, 36, 6), 0),
        ("two-images", (40, 40, 4), 0),
        ("both", (36, 36, 3), 3),
    ],
)
def test_every_space_is_stored_compactly_and_trains(space, image, vector):
    folder = train(DQN, f"{observing(space)} --total-timesteps 72 --batch-size 4 --export-replay")
    with np.load(folder / "replay.npz") as data:
        assert (data["images"].shape[1:], data["vectors"].shape[1:]) == (image, (vector,))
        assert data["images"].dtype == (np.float32 if space in ("channels-first", "depth", "two-images") else np.uint8)
        assert set(data["actions"]) <= set(range(9))
        assert np.array_equal(data["returns"][data["actions"] == 8] >= 1, np.ones((data["actions"] == 8).sum(), bool))
    assert column(folder, "losses/td_loss")


@given(
    st.integers(16, 60),
    st.integers(16, 60),
    st.sampled_from([1, 3, 4]),
    st.booleans(),
    st.sampled_from(
        [("uint8", 255), ("float32", 1), ("float64", 255), ("float16", 1), ("int16", 1000), ("int64", 9), ("bool", 1)]
    ),
)
def test_any_image_reaches_the_network_upright_and_from_0_to_1(height, width, channels, channels_first, kind):
    dtype, top = kind
    space = gym.spaces.Box(
        0, top, (channels, height, width) if channels_first else (height, width, channels), dtype, seed=0
    )
    picture = space.sample()
    pixels, _ = seen(space, picture)
    expected = (picture if channels_first else picture.transpose(2, 0, 1)).astype(float) / top
    assert np.allclose(pixels, expected, atol=1e-6)


def test_resizing_and_grey_match_opencv():
    picture = probes.SPACES["colour"].sample()
    pixels, _ = seen(probes.SPACES["colour"], picture, size=42, grayscale=True)
    assert np.allclose(
        pixels[0] * 255, cv2.resize(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), (42, 42), interpolation=cv2.INTER_AREA)
    )


@pytest.mark.parametrize("name", probes.SPACES)
@pytest.mark.parametrize("resized", [False, True])
def test_a_batch_as_gymnasium_gives_it_is_read_as_in_training(name, resized):
    space = probes.SPACES[name]
    has_colour = name in ("colour", "channels-first", "both", "two-images")
    layout = Layout(space, *(13, has_colour) if resized and Layout(space).images else ())
    observations = [space.sample() for _ in range(3)]
    batch = gym.vector.utils.concatenate(space, observations, gym.vector.utils.create_empty_array(space, 3))
    ours, theirs = layout.read_tensors(batch, stack=1), as_obs(layout.read(observations))
    torch.testing.assert_close(ours.vector[:, 0], theirs.vector)
    rounding = 1.01 if resized and layout.image_dtype == np.uint8 else 0.002
    torch.testing.assert_close(ours.image[:, 0], theirs.image.float(), atol=rounding, rtol=0)


@given(st.integers(0, 999))
def test_a_batch_of_observations_acts_as_a_tensor_does(seed):
    torch.manual_seed(seed)
    obs, rows = Obs(torch.rand(5, 2, 3, 3, 1), torch.rand(5, 2, 4)), torch.randint(-5, 5, (3, 2))
    for action in (
        *(lambda x, index=index: x[index] for index in (2, slice(1, 4), [4, 0], rows, rows[0, 0], torch.rand(5) < 0.5)),
        lambda x: x[:, -1],
        lambda x: torch.stack([x, x], dim=1),
        lambda x: torch.cat([x, x[:2]]),
        lambda x: x.flatten(0, 1),
    ):
        assert same([action(obs).image, action(obs).vector], [action(obs.image), action(obs.vector)])
        assert len(action(obs)) == len(action(obs.image))


@given(st.floats(-6, 6), st.floats(-1e3, 1e3), st.sampled_from([1, 1e4, np.inf]))
def test_a_quantity_in_any_units_reaches_the_network_near_a_scale_of_1(exponent, centre, bound):
    values = torch.linspace(-1, 1, 50).add(centre).mul(10**exponent).view(50, 1)
    inputs = Inputs(Layout(gym.spaces.Box(-bound, bound, (1,))), stack=2, center=False, rescale=True)
    inputs.measure(Obs(torch.zeros(0, 0, 0), value) for value in values)
    blank, seen = inputs.vector(Obs(None, torch.stack([0 * values, values], dim=1))).T
    assert seen.abs().max() <= 10 and seen.max() - seen.min() >= 0.1 and not blank.any()


def test_info_goes_with_its_observation_and_an_episode_has_its_last():
    envs = make_envs("--env-id probes:Clock-v0", count=2)
    steps = [envs.reset(), *(envs.step(torch.tensor([0, 0])) for _ in range(3))]
    assert [timestep.info["time"].tolist() for timestep in steps] == [[0, 0], [1, 1], [2, 2], [0, 0]]
    assert steps[-1].final_info["time"].tolist() == [3, 3]
    assert [episode.info["time"] for episode in steps[-1].episodes] == [3, 3]


def test_discrete_states_are_one_hot_beside_quantities():
    space = gym.spaces.Tuple([probes.SPACES["discrete"], gym.spaces.Box(-9, 9, (2,)), probes.SPACES["counts"]])
    _, vector = seen(space, (-1, np.float32([0.5, -3]), np.array([3, -1])))
    assert vector.tolist() == [0, 1, 0, 0, 0, 0.5, -3, 0, 0, 1, 1, 0, 0, 0]


def test_skipping_sums_rewards_and_stacking_pads_with_blanks():
    envs = make_envs("--env-id probes:Doubling-v0 --frame-skip 3 --frame-stack 3")
    envs.reset()
    first, second = envs.step(torch.tensor([0])), envs.step(torch.tensor([0]))
    assert (first.reward, second.reward, second.episodes) == (7, 8, [(0, 15, 2, False, {})])
    assert [
        timestep.ravel().tolist() for timestep in (first.obs.vector, second.final_obs.vector, second.obs.vector)
    ] == [
        [0, 0, 3],
        [0, 3, 4],
        [0, 0, 0],
    ]


def test_max_episode_steps_can_lengthen_a_tasks_own_limit():
    envs = make_envs("--env-id MountainCar-v0 --max-episode-steps 250")
    envs.reset()
    assert [episode for _ in range(250) for episode in envs.step(torch.tensor([1])).episodes] == [
        (0, -250, 250, True, {})
    ]


@pytest.mark.parametrize("training", [True, False])
def test_a_run_of_negative_rewards_ends_a_training_episode(training):
    task = """--env-id probes:Constant-v0 --env-kwargs '{"reward": -0.5}'"""
    envs = make_envs(f"{task} --negative-reward-limit 3 --negative-reward-penalty 10", training=training)
    envs.reset()
    steps = [envs.step(torch.tensor([0])) for _ in range(6)]
    assert [A2C.learning_signal(envs.task.args, timestep)[0] for timestep in steps] == [
        -0.5,
        -0.5,
        -10.5 if training else -0.5,
    ] * 2
    assert [timestep.terminated for timestep in steps] == [False, False, training] * 2
    assert steps[-1].episodes == [(0, -1.5, 3, False, {})] * training


def test_an_action_table_is_what_the_environment_gets():
    envs = make_envs("--env-id probes:Buttons-v0 --action-table [[1,2],[0,1]]", count=2)
    envs.reset()
    assert envs.step(torch.tensor([1, 0])).reward.tolist() == [1, 12]


@needs_car
def test_car_racing_has_five_actions_or_those_of_a_table():
    assert task_for(A2C, "--env-id CarRacing-v3 --action-table [[0,1,0],[-1,0.3,0],[1,0.3,0]]").num_actions == 3
    assert task_for(A2C, "--env-id CarRacing-v3").num_actions == 5


def test_a_slow_task_is_shared_among_processes_with_the_same_result(monkeypatch):
    flags = "--env-id probes:Slow-v0 --num-envs 5 --total-timesteps 200 --eval-episodes 3"
    alone = train(A2C, f"{flags} --run-dir alone")
    assert len(list(Path().glob("pid-*"))) == 1
    monkeypatch.setattr("common.machine.usable_cores", lambda: 2)
    shared = train(A2C, flags)
    assert len(list(Path().glob("pid-*"))) == 3  # one more for training, and one for evaluation
    assert same(load(alone / "model.pt"), load(shared / "model.pt"))
    assert read(alone)["eval_returns"] == read(shared)["eval_returns"]


@needs_doom
def test_a_vizdoom_timeout_is_a_truncation_with_a_true_screen():
    envs = make_envs(DOOM)
    envs.reset()
    *_, timestep = (envs.step(torch.tensor([0])) for _ in range(75))
    envs.close()
    assert (timestep.truncated, timestep.terminated, timestep.episodes[0][:4]) == (True, False, (0, -300, 75, True))
    assert timestep.final_obs.image.float().mean() > 20
    assert timestep.final_obs.vector.item() == 0.5  # 50 rounds of ammunition


@pytest.mark.parametrize(
    ("script", "number"),
    [(A2C, signal.SIGINT), (A2C, signal.SIGKILL), (A3C, signal.SIGKILL)],
    ids=["int", "kill", "kill-async"],
)
@needs_doom
def test_vizdoom_leaves_nothing_behind(script, number):
    with started(command(script, f"{DOOM} --num-envs 2 --total-timesteps 1e6 --log-frequency 20")) as process:
        wait_for_step("run", 40)
        family = process.children(recursive=True)
        engines = [member for member in family if member.name() == "vizdoom"]
        files = [engine.cwd() for engine in engines]
        files += [area.path for engine in engines for area in engine.memory_maps() if area.path.startswith("/dev/shm")]
        os.killpg(process.pid, number) if number == signal.SIGINT else process.kill()
        assert process.wait(20) in (130, -9)
        wait_until(lambda: not alive(family), seconds=10)
    assert len(engines) == 2 and files[0].startswith(tempfile.gettempdir())
    assert not any(map(os.path.exists, files))
    assert os.listdir() == ["run"]


@pytest.mark.thorough
def test_the_example_in_the_docs_learns(monkeypatch):
    page = ROOT / "docs" / "environments.md"
    Path("catch.py").write_text(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1])
    monkeypatch.delenv("PYTHONPATH")
    _, script, *words = next(words for words in commands(page) if "catch:Catch-v0" in words)
    assert run([sys.executable, ROOT / script, *words, "--run-dir", "run"]).returncode == 0
    assert np.mean(read("run")["eval_returns"]) > 0.8
