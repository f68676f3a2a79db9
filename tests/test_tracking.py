"""wandb's real client, offline or against a server of the test's own; sweep files; TensorBoard; the terminal."""

import json
import os
import pty
import re
import signal
import socket
import struct
import sys
import termios
import time
from pathlib import Path

import numpy as np
import pytest
import wandb
import wandb_server
import yaml
from helpers import (
    A2C,
    DQN,
    ROOT,
    checkpoints,
    command,
    each,
    load,
    read,
    rows,
    run,
    started,
    train,
    wait_for_step,
    wait_until,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from common import Run, command_line
from common.run import settings, tracking


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """No login or setting of the person who runs the tests is seen."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("NETRC", raising=False)


@pytest.fixture
def server(monkeypatch):
    """The user is logged in to it, and has `wandb` and `python` on their path."""
    with wandb_server.serving() as server:
        for name, value in {"MODE": "online", "BASE_URL": server.url, "API_KEY": "0" * 40}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield server


def sync_as_printed(output):
    done = run(re.findall("wandb sync .*", output)[-1], shell=True)
    assert done.returncode == 0 and "ERROR" not in done.stderr, done.stderr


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


def nested(items, name):
    return {item.nested_key[1]: json.loads(item.value_json) for item in items if item.nested_key[:1] == [name]}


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
        args = command_line.parse(script.Args, create_sweep_command_args({"args": assigned})["args"])
        settings.settle(args, script.make_env, None)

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


def make_sweep(server, **overrides):
    """The command of an agent that takes one run of the DQN sweep."""
    Path("dqn_per_nstep.py").symlink_to(DQN.__file__)
    server.overrides = overrides
    assert run(["wandb", "sweep", ROOT / "benchmark" / "sweeps" / "dqn_per_nstep.yaml"]).returncode == 0
    return ["wandb", "agent", "--count", "1", "my-team/my-paper/sweep1"]


@pytest.mark.thorough
def test_wandb_sweep_and_wandb_agent_run_a_sweep_file_and_upload_its_metric(server):
    done = run(make_sweep(server, total_timesteps=200, max_episode_steps=10, eval_episodes=1))
    assert done.returncode == 0 and "WARNING" not in done.stderr, done.stderr

    uploaded = server.runs["run1"]
    assert [uploaded.fields[key] for key in ("project", "sweep")] == ["my-paper", "sweep1"]
    config = {name: entry["value"] for name, entry in json.loads(uploaded.fields["config"]).items()}
    assert config.items() >= read("runs/run1", "config.json").items()
    assert without_own_keys(uploaded.history) == rows("runs/run1")
    assert uploaded.summary["eval/return_mean"] == read("runs/run1")["eval_returns"][0]


def test_a_pruned_run_saves_and_is_neither_preempted_nor_a_failure(server, monkeypatch):
    """L9."""
    monkeypatch.setenv("WANDB_AGENT_MAX_INITIAL_FAILURES", "1")
    with started(make_sweep(server, env_id="CartPole-v1", total_timesteps=1e7, buffer_size=10_000)) as agent:
        wait_for_step("runs/run1", 100)
        server.prune("run1")
        _, log = agent.communicate(timeout=60)
    assert "Agent received command: stop" in log and "Cleaning up finished run" in log and "failed" not in log, log
    assert (server.runs["run1"].preemptions, server.runs["run1"].exit_codes) == (0, [0])
    assert load(checkpoints("runs/run1")[-1])["global_step"] >= rows("runs/run1")[-1]["global_step"]
    assert not Path("runs/run1/result.json").exists()


def test_a_preempted_sweep_run_says_so_and_resumes_when_queued_again_or_by_hand(server, monkeypatch):
    """R4."""
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "run1", "WANDB_PROJECT": "my-paper"}
    words = "--total-timesteps 1e7 --log-frequency 100"
    with started(command(A2C, f"{words} --run-dir None"), env=os.environ | agent) as process:
        wait_for_step("runs/run1", 300)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(20) == 143
    step = rows("runs/run1")[-1]["global_step"]
    assert run(command(A2C, f"{words} --run-dir None --stop-at {step + 300}"), env=os.environ | agent).returncode == 0
    train(A2C, f"{words} --run-dir runs/run1 --track --stop-at {step + 600}")

    (uploaded,) = server.runs.values()
    assert (uploaded.preemptions, uploaded.exit_codes, uploaded.projects) == (1, [143, 0, 0], {"my-paper"})
    assert without_own_keys(uploaded.history) == rows("runs/run1")


@pytest.mark.thorough
def test_the_stop_button_stops_a_run_as_a_signal_does(server, monkeypatch):
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")
    with started(command(A2C, "--track --total-timesteps 1e7")) as process:
        wait_until(lambda: server.runs)
        (uploaded,) = server.runs.values()
        uploaded.stopped = True
        output, _ = process.communicate(timeout=40)
    assert process.returncode == 143 and "Stopped by SIGTERM and saved" in output
    assert (uploaded.preemptions, uploaded.exit_codes) == (0, [143])


def test_a_killed_run_is_not_shown_as_finished(server):
    with started(command(A2C, "--track --total-timesteps 1e7")) as process:
        wait_for_step("run", 300)
    (uploaded,) = server.runs.values()
    wait_until(lambda: uploaded.exit_codes, 20)
    assert process.returncode == -signal.SIGKILL and uploaded.exit_codes == [1]


@pytest.mark.parametrize("modes", ["offline offline", "online offline online offline"])
def test_the_printed_sync_command_gives_one_whole_run(server, monkeypatch, capfd, modes):
    """L8."""
    for start, mode in enumerate(modes.split(), 1):
        monkeypatch.setenv("WANDB_MODE", mode)
        train(A2C, f"--track --run-dir 'my run' --stop-at {100 * start}")
    monkeypatch.setenv("WANDB_MODE", "online")
    sync_as_printed("".join(capfd.readouterr()))

    (uploaded,) = server.runs.values()
    assert without_own_keys(uploaded.history) == rows("my run")
    assert len(uploaded.files["wandb-history.jsonl"]) == len(rows("my run"))
    assert uploaded.summary["global_step"] == 100 * start


def test_the_printed_sync_command_uploads_what_a_lost_network_held_back(server, monkeypatch, capfd):
    monkeypatch.setattr(tracking, "UPLOAD_SECONDS", 1)
    server.takes_rows = False
    train(A2C, "--track")
    server.takes_rows = True
    sync_as_printed(capfd.readouterr().out)
    (uploaded,) = server.runs.values()
    assert without_own_keys(uploaded.history) == rows("run")


def test_a_killed_offline_run_uploads_whole(server, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_MODE", "offline")
    words = "--track --total-timesteps 1e7 --checkpoint-frequency 100 --log-frequency 20"
    with started(command(A2C, words)) as process:
        wait_for_step("run", 300)
        process.suspend()
        time.sleep(1)
        for member in [process, *process.children(recursive=True)]:
            member.kill()
    (log,) = Path("run/wandb").glob("offline-*/*.wandb")
    empty = log.parent.with_name("offline-run-killed-at-once") / log.name
    empty.parent.mkdir()
    empty.write_bytes(log.read_bytes()[:7])
    last_step = (rows("run")[-1]["global_step"] // 100 + 2) * 100
    train(A2C, f"{words} --stop-at {last_step}")
    sync_as_printed("".join(capfd.readouterr()))

    (uploaded,) = server.runs.values()
    assert [row["global_step"] for row in uploaded.history if "charts/SPS" in row] == list(range(20, last_step + 1, 20))


def test_trackers_get_no_stretch_twice_after_a_fall_back():
    words = "--track --tensorboard --checkpoint-frequency 100 --log-frequency 20 --capture-video --eval-episodes 1"
    assert run(command(DQN, f"{words} --stop-at 300 --eval-episodes 0 --no-capture-video")).returncode == 0
    checkpoints("run")[-1].unlink()  # as if the run had been killed just before that save
    assert run(command(DQN, words)).returncode == 0

    assert len({record.run_id for record in records("run", "run")}) == 1
    assert [row["global_step"] for row in history("run") if "charts/SPS" in row] == list(range(20, 601, 20))
    assert history("run")[-1]["video"] and list(Path("run/wandb").rglob("*.webm"))
    assert_board_is_whole("run")


def board_rows(folder):
    """(step, value) of each scalar that TensorBoard shows."""
    board = EventAccumulator(f"{folder}/tensorboard", {"scalars": 0}).Reload()
    return {name: [(event.step, event.value) for event in board.Scalars(name)] for name in board.Tags()["scalars"]}


def assert_board_is_whole(folder):
    names = {name for row in rows(folder) for name in row} - {"global_step"}
    assert board_rows(folder) == {
        name: [(row["global_step"], np.float32(row[name])) for row in rows(folder, name)] for name in names
    }


def test_a_tracker_that_is_added_later_gets_the_rows_that_it_lacks():
    both = "--track --tensorboard"
    train(A2C, "--eval-episodes 1 --stop-at 200")
    train(A2C, f"--eval-episodes 1 --stop-at 400 {both}")
    train(A2C, "--eval-episodes 1")
    result = read("run")
    for _ in range(2):  # to the finished run, which the second time lacks nothing
        train(A2C, f"--eval-episodes 1 {both}")
        assert history("run") == rows("run") and read("run") == result
        assert_board_is_whole("run")


def test_a_scripts_images_reach_wandb_and_its_histograms_both_trackers(monkeypatch, capfd):
    """E3, E4."""
    picture = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    finish = Run.finish

    def log_and_finish(run):
        image = wandb.Image(picture)
        run.log({"saliency": image})
        run.log({"saliency": image, "again": 1})  # the first has taken its file
        run.log({"q_values": np.array([0, 0, 0, 32.0])})
        return finish(run)

    monkeypatch.setattr(Run, "finish", log_and_finish)
    train(A2C, "--track --tensorboard")

    first, again, last = (record.item for record in records("run", "history")[-3:])
    (path,) = Path("run/wandb").glob("offline-*/files/" + nested(first, "saliency")["path"])
    assert np.array_equal(Image.open(path), picture)
    assert as_dict(again)["again"] == 1 and "took only the numbers" in capfd.readouterr().out

    counts = [3, *[0] * 30, 1]
    assert nested(last, "q_values") == {"_type": "histogram", "values": counts, "bins": list(range(33))}
    (event,) = EventAccumulator("run/tensorboard", {"histograms": 0}).Reload().Histograms("q_values")
    shown = event.histogram_value
    assert (event.step, shown.min, shown.bucket_limit, shown.bucket) == (600, 0, list(range(1, 33)), counts)


@pytest.mark.parametrize("first_mode", ["online", "offline"])
def test_a_run_that_version_0_4_tracked_uploads_whole(server, monkeypatch, first_mode):
    """Its wandb.json names no last row, and its offline logs would replace what the server has."""
    train(A2C, "--stop-at 300")
    Path("run/wandb.json").write_text(json.dumps({"id": "old", "sent_through": -1}))
    with wandb.init(id="old", dir="run", mode=first_mode, settings=wandb.Settings(console="off")) as old:
        for row in rows("run"):
            old.log(row)
    wandb.teardown()
    train(A2C, "--track")
    ((name, uploaded),) = server.runs.items()
    assert without_own_keys(uploaded.history) == rows("run") and (name == "old") == (first_mode == "online")


@pytest.mark.parametrize("trouble", ["no login", "a server that never answers"])
def test_tracking_never_costs_the_training(server, monkeypatch, capfd, trouble):
    monkeypatch.setattr(tracking, "CONNECT_SECONDS", 4)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        if trouble == "no login":
            monkeypatch.delenv("WANDB_API_KEY")
        train(A2C, "--track")
    output = capfd.readouterr().out
    assert "logging offline" in output
    assert history("run") == rows("run")

    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    sync_as_printed(output)
    (uploaded,) = server.runs.values()
    assert without_own_keys(uploaded.history) == rows("run") and uploaded.exit_codes[-1] == 0


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with open(terminal, "w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        train(A2C)
        monkeypatch.undo()
    last = os.read(screen, 10_000).decode().split("\r100% ")[-1]
    os.close(screen)
    assert all(part in last for part in ("600/600 steps", "return ", " steps/s", "00:00 left"))
