"""The run folder, repeatability, evaluation, and the ways in which a run ends."""

import importlib.metadata
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, pstdev

import cv2
import numpy as np
import pytest
import torch
from helpers import (
    A2C,
    A3C,
    ASYNCHRONOUS,
    DQN,
    PPO,
    Q_LEARNING,
    RAINBOW,
    REPLAYING,
    begun_before_the_oldest,
    checkpoints,
    column,
    command,
    each,
    load,
    main,
    make_envs,
    read,
    rows,
    run,
    same,
    small,
    train,
)

from common import Run, Task, device, flags, machine
from common.envs import vector

BREAKOUT = "--env-id BreakoutNoFrameskip-v4 --network thin"


@each()
def test_the_run_folder(capsys, script):
    folder = train(script, "--eval-episodes 3 --log-frequency 200 --seed 7")
    config, result = read(folder, "config.json"), read(folder)
    assert config.keys() == flags.hints(script.Args).keys() | {
        "script",
        "format_version",
        "versions",
        "git_commit",
        "given_flags",
        "free_flags",
        "protocol",
    }
    assert config["versions"]["torch"] == importlib.metadata.version("torch")
    assert [result[key] for key in ("script", "env_id", "seed", "global_step")] == [
        script.__name__,
        "CartPole-v1",
        7,
        600,
    ]
    assert result["train_return_last100"] == pytest.approx(fmean(begun_before_the_oldest(folder)))
    assert column(folder, "charts/episodic_return") == column(folder, "charts/episodic_length")
    assert result["protocol"]["max_episode_steps"] == 500
    assert result["train_seconds"] == rows(folder)[-1]["wall_seconds"] > 0
    assert same(load(folder / "model.pt"), dict(load(checkpoints(folder)[-1])["network"]))
    for key in ("global_step", "wall_seconds"):
        assert column(folder, key) == sorted(column(folder, key))

    scores, output = result["eval_returns"], capsys.readouterr().out
    assert (
        f"mean {fmean(scores):.2f}, std {pstdev(scores):.2f}, min {min(scores):g}, max {max(scores):g} over 3 episodes"
        in output
    )
    assert "stack 1, skip 1, rewards not clipped" in output
    assert "\r" not in output


@each()
def test_the_same_command_gives_the_same_weights(monkeypatch, script):
    """R1, in two processes that use every core."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert run(command(script, f"{BREAKOUT} --total-timesteps 200 --run-dir a")).returncode == 0
    train(script, f"{BREAKOUT} --total-timesteps 200 --run-dir b")
    assert same(load("a/model.pt"), load("b/model.pt"))
    assert not same(load("a/model.pt"), load(train(script, f"{BREAKOUT} --total-timesteps 200 --seed 2") / "model.pt"))


@each()
def test_evaluating_and_saving_do_not_change_training(script):
    """F7, with an environment that draws from the global generators."""
    flags = f"--env-id probes:Careless-v0 --eval-episodes 2 {'--noisy' if script is A2C else ''}"
    plain = train(script, f"{flags} --run-dir plain")
    watched = train(script, f"{flags} --eval-frequency 200 --checkpoint-frequency 140")
    assert [row["global_step"] for row in rows(watched, "eval/return_mean")] == [200, 400, 600]
    assert same(load(plain / "model.pt"), load(watched / "model.pt"))
    assert read(plain)["eval_returns"] == read(watched)["eval_returns"]


def test_eight_runs_at_once_get_eight_folders():
    """R5."""
    words = [
        sys.executable,
        A2C.__file__,
        *["--env-id", "CartPole-v1", "--total-timesteps", "80", "--eval-episodes", "0"],
    ]
    with ThreadPoolExecutor(8) as pool:
        assert [done.returncode for done in pool.map(run, [words] * 8)] == [0] * 8
    assert len(list(Path("runs").glob("*/result.json"))) == 8


def test_folders_named_in_the_same_second_differ(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "noon")
    for _ in range(2):
        assert main(A2C, small(A2C, "--run-dir None --total-timesteps 20 --exp-name ../a/b")) == 0
    assert os.listdir() == ["runs"]
    assert len(list(Path("runs").glob("*/result.json"))) == 2


@pytest.mark.parametrize(("train_frequency", "num_envs"), [(4, 1), (4, 4), (4, 6), (3, 2), (1, 5)])
def test_the_number_of_environments_never_changes_the_replay_ratio(train_frequency, num_envs):
    folder = train(DQN, f"--learning-starts 60 --stop-at 180 --train-frequency {train_frequency} --num-envs {num_envs}")
    assert load(checkpoints(folder)[-1])["optimizer"]["state"][0]["step"] == 120 / train_frequency


@pytest.mark.parametrize("tau", [1, 0.25])
def test_the_target_moves_by_tau_on_time(tau):
    folder = train(DQN, f"--tau {tau} --total-timesteps 200 --checkpoint-frequency 50 --num-envs 2")
    _, at_100, at_150, at_200 = map(load, checkpoints(folder))
    assert same(at_100["target"], at_150["target"])
    for name, weights in at_200["target"].items():
        assert torch.allclose(weights, (1 - tau) * at_150["target"][name] + tau * at_200["network"][name], atol=1e-7)


def test_dqn_schedules():
    folder = train(DQN, "--learning-starts 100 --exploration-fraction 0.5 --end-e 0.1 --log-frequency 100")
    used_at = np.arange(96, 600, 100)
    assert column(folder, "charts/epsilon") == pytest.approx(np.interp(used_at, [100, 400], [1, 0.1]))
    assert column(folder, "charts/beta") == pytest.approx(np.interp(used_at, [0, 600], [0.4, 1]))


@each()
def test_a_loss_that_turns_nan_stops_the_run_and_spares_its_checkpoints(capsys, script):
    """R11."""
    huge = """--env-id probes:Faulty-v0 --env-kwargs '{"fault": "huge"}' --total-timesteps 1000
        --checkpoint-frequency 100 --keep-checkpoints 1"""
    huge += " --no-distributional" * (script is RAINBOW)  # its atoms bound any reward
    assert main(script, small(script, huge)) == 1
    assert "training diverged" in capsys.readouterr().err
    (kept,) = map(load, checkpoints("run"))
    assert kept["global_step"] == 600
    assert all(weights.isfinite().all() for weights in kept["network"].values())
    assert not any(Path("run", name).exists() for name in ("model.pt", "result.json"))


@each(DQN, A3C)
@pytest.mark.parametrize("source", ["reward", "observation"])
def test_a_nan_from_the_environment_is_named(capsys, script, source):
    assert (
        main(
            script, small(script, f"""--env-id probes:Faulty-v0 --env-kwargs '{{"fault": "{source}"}}' --num-envs 2""")
        )
        == 1
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert "probes:Faulty-v0" in line and source in line and "NaN" in line


@each()
def test_target_return_waits_for_a_full_window(script):
    """F8: the first game meets the target, and the mean of 20 does only at game 40."""
    scores = [5] + [0] * 29 + [10]
    flags = f"""--env-id probes:Scripted-v0 --env-kwargs '{{"scores": {scores}}}' --num-envs 1 --total-timesteps 1e6"""
    result = read(train(script, f"{flags} --target-return 5 {'--num-minibatches 1' * (script is PPO)}"))
    assert result["target_reached"]
    assert result["global_step"] == 40 if script not in ASYNCHRONOUS else 40 <= result["global_step"] < 1000


def test_a_cost_reaches_its_target_from_above():
    flags = (
        f"""--env-id probes:Scripted-v0 --env-kwargs '{{"scores": {[10] * 30 + [0]}}}' --num-envs 1 --reward-scale -1"""
    )
    assert read(train(DQN, f"{flags} --target-return 5"))["global_step"] == 40


def test_evaluation_does_not_favour_short_episodes():
    scores = read(train(A2C, "--env-id probes:Lottery-v0 --total-timesteps 20 --eval-episodes 25"))["eval_returns"]
    lengths = [np.random.default_rng(seed).integers(1, 60) for seed in vector.seeds(10, 1, vector.EVALUATION)]
    assert scores == np.repeat(lengths, [3] * 5 + [2] * 5).tolist()


def test_evaluation_of_an_endless_task_ends(monkeypatch):
    monkeypatch.setattr(vector, "ENDLESS_EPISODE_STEPS", 70)
    folder = train(A2C, "--env-id probes:Constant-v0 --eval-episodes 1")
    assert read(folder)["eval_returns"] == [70]
    assert not column(folder, "charts/episodic_return")


@each()
def test_eval_only_repeats_the_evaluation_and_changes_nothing(script):
    lstm = "--lstm" if script in ASYNCHRONOUS else ""
    folder = train(
        script, f"{BREAKOUT} --preset fast --total-timesteps 100 --max-episode-steps 60 --eval-episodes 3 {lstm}"
    )
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('"device": null', '"device": "cuda:3"')
    )
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert main(script, ["--eval-only", "--run-dir", "run"]) == 0
    (report,) = folder.glob("eval-*.json")
    again = read(folder, report.name)
    assert (again.pop("env_kwargs"), again.pop("changed_flags")) == ({}, {})
    assert again.items() <= read(folder).items()
    assert all(path.read_bytes() == content for path, content in before.items())


def test_eval_only_takes_the_newest_checkpoint_of_an_unfinished_run():
    folder = train(A2C, "--checkpoint-frequency 200")
    for path in (folder / "result.json", folder / "model.pt", checkpoints(folder)[-1]):
        path.unlink()
    assert main(A2C, ["--eval-only", "--run-dir", "run", "--eval-greedy"]) == 0
    report = read(folder, next(folder.glob("eval-*.json")).name)
    assert (report["global_step"], len(report["eval_returns"]), report["protocol"]["eval_policy"]) == (
        400,
        30,
        "greedy",
    )
    assert main(DQN, ["--eval-only", "--run-dir", "run"]) == 2
    assert main(A2C, ["--eval-only", "--run-dir", "run", "--frame-stack", "2"]) == 2


@each(A2C, A3C)
def test_actor_critics_evaluate_sampled_or_greedy(script):
    flags = "--env-id probes:Chain-v0 --total-timesteps 20 --eval-episodes 30"
    assert len(set(read(train(script, flags))["eval_returns"])) == 3
    assert len(set(read(train(script, f"{flags} --eval-greedy --run-dir greedy"))["eval_returns"])) == 1


@each()
def test_load_model_starts_a_new_run_from_saved_weights(capsys, script):
    saved = load(train(script, "--run-dir first") / "model.pt")
    folder = train(script, "--load-model first/model.pt --seed 2 --learning-rate 1e-30 --total-timesteps 20")
    state = load(checkpoints(folder)[-1])
    assert all(torch.allclose(weights, saved[name]) for name, weights in state["network"].items())
    if script in Q_LEARNING:
        assert same(
            state["target"]["actions.weight" if script in REPLAYING else "network.actions.weight"],
            saved["actions.weight"],
        )
    assert main(script, small(script, "--load-model first --hidden-size 16 --run-dir other")) == 2
    assert "size mismatch" in capsys.readouterr().err


def frames_of(path):
    video, frames = cv2.VideoCapture(str(path)), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames)


def test_videos_are_whole_episodes_in_colour():
    folder = train(A2C, f"{BREAKOUT} --total-timesteps 20 --eval-episodes 11 --max-episode-steps 30 --capture-video")
    videos = sorted(folder.glob("videos/*.webm"))
    assert [frames_of(path).shape for path in videos] == [(30, 210, 160, 3)] * 2
    assert b"V_VP8" in videos[0].read_bytes()
    assert frames_of(videos[0])[0, 60, 80] == pytest.approx([200, 72, 72], abs=15)  # the top row of bricks is red


def test_the_video_shows_the_episode_that_the_agent_plays():
    envs = make_envs("--env-id ALE/Breakout-v5 --no-grayscale", count=2, record=True)
    envs.reset()
    ended = 0
    for actions in torch.randint(4, (500, 2), generator=torch.Generator().manual_seed(0)):
        timestep = envs.step(actions)
        ended += timestep.episode_start[0]
        assert np.array_equal(
            cv2.resize(envs.backend.render(), (84, 84), interpolation=cv2.INTER_AREA), timestep.obs.image[0, -1]
        )
    assert ended


def test_other_tasks_are_filmed_too():
    folder = train(DQN, "--total-timesteps 8 --eval-episodes 1 --capture-video")
    assert frames_of(*folder.glob("videos/*.webm")).shape == (read(folder)["eval_returns"][0], 400, 600, 3)


def test_auto_precision_follows_the_hardware_and_a_resume_keeps_it(monkeypatch):
    words = f"{BREAKOUT} --precision auto --total-timesteps 40"
    monkeypatch.setattr(device, "has_bfloat16", lambda _: True)
    assert read(train(A2C, "--precision auto --run-dir vector"), "config.json")["precision"] == "float32"
    train(A2C, f"{words} --stop-at 20 --run-dir moved")
    train(A2C, f"{words} --stop-at 20 --run-dir stayed")
    train(A2C, f"{words} --run-dir stayed")
    monkeypatch.setattr(device, "has_bfloat16", lambda _: False)
    assert read(train(A2C, f"{words} --run-dir moved"), "config.json")["precision"] == "bfloat16"
    assert same(load("moved/model.pt"), load("stayed/model.pt"))
    assert read(train(A2C, words), "config.json")["precision"] == "float32"


def test_emulators_that_run_during_the_update_change_nothing(monkeypatch):
    overlaps, send = set(), vector.Envs.send
    monkeypatch.setattr(vector.Envs, "send", lambda self, actions: overlaps.add(self.overlap) or send(self, actions))
    words = f"{BREAKOUT} --total-timesteps 200 --max-episode-steps 30 --batch-size 8"
    monkeypatch.setattr(Task, "threads", lambda *_: 1)
    for cores in (1, 2):
        overlaps.clear()
        monkeypatch.setattr(machine, "usable_cores", lambda cores=cores: cores)
        train(DQN, f"{words} --run-dir {cores}")
        assert overlaps == {cores == 2}
    assert same(load("1/model.pt"), load("2/model.pt"))


def test_a_dry_run_prints_the_values_in_force_and_writes_nothing(capsys):
    assert main(DQN, ["--preset", "fast", "--batch-size", "8", "--dry-run"]) == 0
    values = json.loads(capsys.readouterr().out)
    assert [values[key] for key in ("network", "batch_size", "frame_stack", "frame_bytes")] == ["pooled", 8, 4, 84 * 84]
    assert not os.listdir()


def test_the_speed_spans_a_second_however_close_the_lines_are(monkeypatch):
    """The last steps seem to take no time, as when several workers report at once."""
    seconds = property(lambda run: float(np.interp(run.step, [0, 200, 400, 420], [0, 4, 5, 5])))
    monkeypatch.setattr(Run, "seconds", seconds)
    folder = train(A2C, "--total-timesteps 420 --log-frequency 100")
    assert column(folder, "charts/SPS") == [50, 50, 80, 200, 220]
