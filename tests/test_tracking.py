"""wandb's real client, offline or against a server of the test's own; sweep files; TensorBoard; the terminal."""

import json
import os
import pty
import signal
import socket
import struct
import sys
import termios
from pathlib import Path

import pytest
import wandb_server
import yaml
from helpers import A2C, DQN, ROOT, checkpoints, column, command, each, read, rows, run, started, train, wait_for_step
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from common import flags


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """No login or setting of the person who runs the tests is seen."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("NETRC", raising=False)


def scan(path):
    """A .wandb file is a LevelDB log after a header of 7 bytes: blocks of 32 KiB, with records in fragments."""
    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        _checksum, length, place = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if place in (1, 4):  # the whole record, or its last fragment
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def records(folder, kind):
    """What wandb would upload, from each start of the run in turn."""
    paths = sorted(Path(folder).glob("wandb/offline-*/*.wandb"))
    return [getattr(record, kind) for path in paths for record in scan(path) if record.HasField(kind)]


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def without_own_keys(logged):
    return [{key: value for key, value in row.items() if not key.startswith("_")} for row in logged]


def history(folder):
    return without_own_keys(as_dict(record.item) for record in records(folder, "history"))


def wandb_config(folder):
    updates = [record.config for record in records(folder, "run")] + records(folder, "config")
    return as_dict(item for update in updates for item in update.update)


@each()
def test_a_sweep_file_runs_as_an_agent_would_run_it(monkeypatch, script):
    sweep = yaml.safe_load((ROOT / "benchmark" / "sweeps" / f"{script.__name__}.yaml").read_text())
    assert sweep.keys() == {"program", "method", "metric", "parameters"}
    for end in (0, -1):  # every value at both ends of its range is taken
        assigned = wandb_server.assign(sweep, end)
        flags.check(flags.parse(script.Args, create_sweep_command_args({"args": assigned})["args"], {}))

    assigned = wandb_server.assign(sweep, -1, total_timesteps=2e2, max_episode_steps=10, eval_episodes=1)
    Path("assigned.yaml").write_text(yaml.safe_dump(assigned | {"wandb_version": 1}))
    for name, value in {
        "SWEEP_ID": "sweep1",
        "RUN_ID": "run1",
        "PROJECT": "theirs",
        "SWEEP_PARAM_PATH": "assigned.yaml",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    words = [sys.executable, ROOT / sweep["program"], *create_sweep_command_args({"args": assigned})["args"]]
    done = run(words)
    assert done.returncode == 0, done.stderr

    assert {(record.run_id, record.project, record.sweep_id) for record in records("runs/run1", "run")} == {
        ("run1", "theirs", "sweep1")
    }
    assert history("runs/run1") == rows("runs/run1")
    assert history("runs/run1")[-1][sweep["metric"]["name"]] == read("runs/run1")["eval_returns"][0]
    assert wandb_config("runs/run1").items() >= read("runs/run1", "config.json").items()
    assert wandb_config("runs/run1")["network"] == script.PRESETS["fast"]["network"]


def test_wandb_sweep_and_wandb_agent_run_a_sweep_file_and_upload_its_metric(monkeypatch):
    Path("dqn_per_nstep.py").symlink_to(DQN.__file__)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with wandb_server.serving(total_timesteps=200, max_episode_steps=10, eval_episodes=1) as server:
        for name, value in {"MODE": "online", "BASE_URL": server.url, "API_KEY": "0" * 40}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        assert run(["wandb", "sweep", ROOT / "benchmark" / "sweeps" / "dqn_per_nstep.yaml"]).returncode == 0
        done = run(["wandb", "agent", "--count", "1", "my-team/my-paper/sweep1"])
    assert done.returncode == 0 and "WARNING" not in done.stderr, done.stderr

    assert [server.runs[0][key] for key in ("name", "project", "sweep")] == ["run1", "my-paper", "sweep1"]
    config = {name: entry["value"] for name, entry in json.loads(server.runs[-1]["config"]).items()}
    assert config.items() >= read("runs/run1", "config.json").items()
    assert without_own_keys(server.history()) == rows("runs/run1")
    assert server.history()[-1]["eval/return_mean"] == read("runs/run1")["eval_returns"][0]


def test_a_preempted_sweep_run_says_so_and_resumes_when_queued_again(monkeypatch):
    """R4."""
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "run1")
    words = command(A2C, "--total-timesteps 1e7 --log-frequency 100 --run-dir None")
    with started(words) as process:
        wait_for_step("runs/run1", 300)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(20) == 143
    assert len(records("runs/run1", "preempting")) == 1
    assert run([*words, "--stop-at", str(rows("runs/run1")[-1]["global_step"] + 300)]).returncode == 0
    assert [record.exit_code for record in records("runs/run1", "exit")] == [143, 0]
    assert history("runs/run1") == rows("runs/run1")


def test_trackers_get_no_stretch_twice_after_a_fall_back():
    words = "--track --tensorboard --checkpoint-frequency 100 --log-frequency 20 --capture-video --eval-episodes 1"
    assert run(command(DQN, f"{words} --stop-at 300 --eval-episodes 0 --no-capture-video")).returncode == 0
    checkpoints("run")[-1].unlink()  # as if the run had been killed just before that save
    assert run(command(DQN, words)).returncode == 0

    assert len({record.run_id for record in records("run", "run")}) == 1
    assert [row["global_step"] for row in history("run") if "charts/SPS" in row] == list(range(20, 601, 20))
    assert history("run")[-1]["video"] and list(Path("run/wandb").rglob("*.webm"))
    board = EventAccumulator("run/tensorboard", {"scalars": 0}).Reload()
    for name in ("losses/td_loss", "charts/episodic_return", "eval/return_mean"):
        assert [event.value for event in board.Scalars(name)] == pytest.approx(column("run", name))


@pytest.mark.parametrize("trouble", ["no login", "a server that never answers"])
def test_tracking_never_costs_the_training(monkeypatch, trouble):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        if trouble != "no login":
            monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        with started(command(A2C, "--track")) as process:
            output, _ = process.communicate(timeout=90)
    assert process.returncode == 0
    assert "logging offline" in output
    assert history("run") == rows("run")


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with open(terminal, "w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        train(A2C)
        monkeypatch.undo()
    last = os.read(screen, 10_000).decode().split("\r100% ")[-1]
    os.close(screen)
    assert all(part in last for part in ("600/600 steps", "score ", " steps/s", "00:00 left"))
