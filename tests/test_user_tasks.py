"""The tasks that people bring train from flags alone, with the real packages."""

import json
import os
import re
from pathlib import Path
from statistics import fmean

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import A2C, A3C, ADQN, DQN, column, main, make_envs, read, small, train

SCRIPTS = DQN, A2C, ADQN, A3C


def task(name, **kwargs):
    return f"--env-id user_tasks:{name}-v0 --env-kwargs '{json.dumps(kwargs)}'"


def atari(game, **kwargs):
    return f"--env-id ALE/{game}-v5 --env-kwargs '{json.dumps(kwargs)}'"


def learn(script, flags):
    """The mean return of the best actions, after training with --preset fast."""
    policy = "--eval-epsilon 0" if script in (DQN, ADQN) else "--eval-greedy"
    return fmean(
        read(train(script, f"--preset fast --precision float32 {policy} --eval-episodes 40 {flags}"))["eval_returns"]
    )


TASKS = {
    "U1-mode": atari("Breakout", mode=4, difficulty=1),
    "U2-ram": atari("Pong", obs_type="ram"),
    "U3-minigrid": "--env-id minigrid:MiniGrid-Empty-5x5-v0",
    "U4-minatar": "--env-id MinAtar/Breakout-v1",
    "U6-switches": task("Lamps"),
    "U7-two-images": task("Mirrors", right=(20, 24, 1)),
    "U8-one-instance": f"{task('Licensed')} --num-envs 1",
    "U9-raw-units": task("RawCartPole"),
    "highway": """--env-id highway_env:highway-fast-v0 --env-kwargs '{"config": {"vehicles_count": 1}}'""",
    "blackjack": "--env-id Blackjack-v1",
}


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_every_script_trains_and_evaluates_on_every_kind_of_task(script, name):
    """U1 to U9. What is saved is all that the agent needs, so --eval-only gives the same returns."""
    warm_up = "--learning-starts 8 --batch-size 4" * (script is DQN)
    flags = f"--num-envs 1 --total-timesteps 30 --max-episode-steps 10 --eval-episodes 1 {warm_up} {TASKS[name]}"
    result = read(train(script, flags))
    assert (result["global_step"], len(result["eval_returns"])) == (30, 1)
    assert column("run", "losses/grad_norm")[-1] > 0
    assert main(script, ["--eval-only", "--run-dir", "run"]) == 0
    (again,) = Path("run").glob("eval-*.json")
    assert read("run", again.name)["eval_returns"] == result["eval_returns"]


# Atari as ALE offers it


def test_a_mode_and_a_difficulty_are_played_and_recorded():
    """U1. Difficulty 1 narrows Breakout's paddle, and mode 3 fills Freeway's road."""

    def screen(game, **kwargs):
        return make_envs(atari(game, **kwargs)).reset().obs.image

    assert torch.equal(screen("Breakout", difficulty=0), screen("Breakout"))
    assert not torch.equal(screen("Breakout", difficulty=1), screen("Breakout", difficulty=0))
    assert not torch.equal(screen("Freeway", mode=3), screen("Freeway", mode=0))
    flags = "--num-envs 1 --total-timesteps 20"
    protocol = read(train(A2C, f"{atari('Breakout', mode=4, difficulty=1)} {flags}"))["protocol"]
    assert (protocol["mode"], protocol["difficulty"], protocol["sticky_actions"]) == (4, 1, 0.25)


def test_a_mode_that_the_game_lacks_is_refused_with_those_that_it_has(capsys):
    """U1."""
    assert main(A2C, small(A2C, atari("Breakout", mode=1))) == 2
    assert re.search(r"0,? 4,? 8,? 12", capsys.readouterr().err)
    assert main(A2C, small(A2C, atari("Breakout", difficulty=2))) == 2
    assert re.search(r"difficult.*0,? (and |or )?1", capsys.readouterr().err)
    assert not Path("run").exists()


def test_ram_is_128_scaled_bytes_and_frames_are_skipped_once():
    """U2. A random episode of Pong takes 760 to 1,300 steps of four frames; with two skips it would take a quarter."""
    flags = f"{atari('Pong', obs_type='ram')} --num-envs 1 --total-timesteps 5 --eval-episodes 1 --frame-stack 1"
    result = read(train(A2C, flags))
    assert (result["protocol"]["obs_type"], result["protocol"]["frame_skip"]) == ("ram", 4)
    assert 750 < result["eval_lengths"][0] < 1500
    env = gym.make("ale_py:ALE/Pong-v5", obs_type="ram")
    env.reset(seed=0)
    ram = torch.as_tensor(np.array([env.step(step % 6)[0] for step in range(100)]))
    assert ram.shape == (100, 128)
    assert A2C.load("run")(ram)[1].abs().max() < 10  # about 100 on raw bytes


# MiniGrid and MinAtar


def test_minigrid_is_learnt_without_its_mission(capsys):
    """U3."""
    assert learn(A2C, "--env-id minigrid:MiniGrid-Empty-5x5-v0 --num-envs 16 --total-timesteps 24000") >= 0.9
    assert "mission" in capsys.readouterr().out


def test_a_small_board_is_not_magnified():
    """U4."""
    network, sides = DQN.load(train(DQN, "--env-id MinAtar/Breakout-v1 --total-timesteps 20")), []
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape[-2:]))
    assert network(torch.zeros(2, 10, 10, 4, dtype=torch.bool)).shape == (2, 3)
    assert max(sides) == 10


def frames_of(folder):
    video, frames = cv2.VideoCapture(str(min(Path(folder).glob("videos/*.webm")))), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame)
    return np.array(frames)


def test_a_video_of_minatar_can_be_watched():
    """U5."""
    frames = frames_of(
        train(A2C, "--env-id MinAtar/Breakout-v1 --total-timesteps 20 --eval-episodes 1 --capture-video")
    )
    assert len(frames) >= read("run")["eval_lengths"][0]
    assert min(frames.shape[1:3]) >= 100
    assert frames.max() > 100
    assert np.abs(frames[0].astype(int) - frames[2]).max() > 50  # the ball has moved


@pytest.mark.parametrize("frames", ["floats", "bytes"])
def test_a_video_has_the_brightness_that_was_rendered(frames):
    """U5."""
    folder = train(A2C, f"{task('Filmed', frames=frames)} --total-timesteps 20 --eval-episodes 1 --capture-video")
    assert frames_of(folder).mean() == pytest.approx(128, abs=4)


# Actions


@pytest.mark.parametrize("actions", ["multi-discrete", "multi-binary", "tuple", "dict"])
def test_every_combination_of_switches_is_an_action(capsys, actions):
    """U6."""
    flags = "--num-envs 16 --total-timesteps 4000 --batch-size 64 --train-frequency 8 --learning-rate 1e-2"
    assert learn(DQN, f"{task('Lamps', actions=actions)} {flags} --exploration-fraction 1") == 1
    assert "16 actions" in capsys.readouterr().out


def test_too_many_combinations_are_refused_with_the_limit(capsys):
    """U6."""
    assert main(A2C, small(A2C, task("Lamps", actions="vast"))) == 2
    error = capsys.readouterr().err.replace(",", "")
    assert str(2**40) in error
    assert re.search(r"\b\d{3,6}\b", error)


# Observations


@pytest.mark.thorough
def test_both_of_two_images_are_seen():
    """U7."""
    assert learn(A2C, f"{task('Mirrors')} --num-envs 16 --num-steps 1 --no-center-frames --total-timesteps 9600") == 1


@pytest.mark.thorough
def test_a_task_in_raw_units_is_learnt_as_the_plain_one_is():
    """U9."""
    flags = "--env-id user_tasks:RawCartPole-v0 --preset fast --norm-rewards --total-timesteps 100000 --no-cuda"
    assert main(A2C, [*flags.split(), "--eval-episodes", "10", "--run-dir", "run"]) == 0
    assert fmean(read("run")["eval_returns"]) > 450
    assert main(A2C, ["--eval-only", "--run-dir", "run"]) == 0
    (again,) = Path("run").glob("eval-*.json")
    assert read("run", again.name)["eval_returns"] == read("run")["eval_returns"]


@pytest.mark.parametrize(
    ("kind", "preset"), [("bytes", "paper"), ("bytes", "fast"), ("offset", "fast"), ("loose", "fast")]
)
def test_numbers_are_learnt_whatever_their_units_and_stated_bounds(kind, preset):
    """U9. The run is stopped on the way, so the scale must outlast a resume."""
    flags = f"{task('Gauge', kind=kind)} --preset {preset} --optimizer adam --learning-rate 3e-3 --num-envs 16"
    flags += " --num-steps 1 --total-timesteps 3200"
    learn(A2C, f"{flags} --stop-at 1600")
    assert learn(A2C, flags) == 1
    assert max(column("run", "losses/value_loss")) < 2


# Simulators, memory and ids


def other_processes():
    """That have stepped an environment. The run's own does so too, when it tries the task out."""
    return {path.name for path in Path("pids").iterdir()} - {str(os.getpid())}


def test_a_simulator_that_allows_one_instance_gets_a_process_for_each():
    """U8."""
    train(A2C, f"{task('Licensed')} --num-envs 4 --total-timesteps 140 --eval-episodes 0")
    assert len(other_processes()) == 4
    assert column("run", "charts/episodic_return") == [7] * 20


@pytest.mark.parametrize(("script", "count"), [(DQN, 1), (ADQN, 2)], ids=["dqn", "adqn"])
def test_a_simulator_that_allows_one_instance_is_evaluated_during_training(script, count):
    """U8."""
    flags = f"--num-envs {count} --total-timesteps 100 --eval-frequency 70 --eval-episodes 2"
    assert read(train(script, f"{task('Licensed')} {flags}"))["eval_returns"] == [7, 7]
    assert column("run", "eval/return_mean") == [7, 7]


def test_a_process_for_each_environment_can_be_asked_for():
    """U8."""
    train(A2C, f"{task('Unlicensed')} --num-envs 2 --total-timesteps 70 --process-per-env")
    assert len(other_processes()) == 2


def test_a_short_run_needs_no_room_for_a_full_buffer():
    """U11. A million of these frames are 49 GB, and a thousand million more than any machine has."""
    for size in ("1e6", "1e9"):
        flags = f"{task('FloatFrames')} --total-timesteps 80 --buffer-size {size} --run-dir {size} --export-replay"
        with np.load(train(DQN, f"{flags} --network small --batch-size 4") / "replay.npz") as replay:
            assert len(replay["actions"]) == 80


def test_a_short_run_loses_no_transition_to_its_smaller_buffer():
    """U11. Episodes of one step store the most frames: a whole stack each, and the frame that a time limit cut."""
    flags = f"{task('Timed')} --max-episode-steps 1 --frame-stack 4 --total-timesteps 202 --buffer-size 1e6"
    with np.load(train(DQN, f"{flags} --export-replay") / "replay.npz") as replay:
        assert len(replay["actions"]) == read("run")["global_step"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("PongNoFramskip-v4", "PongNoFrameskip-v4"),
        ("QbertNoFrameSkp-v4", "QbertNoFrameskip-v4"),
        ("MinAtar/Brekout-v1", "MinAtar/Breakout-v1"),
        ("minigrid:MiniGrid-Emty-5x5-v0", "MiniGrid-Empty-5x5-v0"),
    ],
)
def test_a_mistyped_id_is_answered_with_the_right_one(capsys, typed, meant):
    """U12."""
    assert main(A2C, small(A2C, f"--env-id {typed}")) == 2
    assert meant in capsys.readouterr().err
