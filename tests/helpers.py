"""Ways to run the scripts, in this process or as a user would."""

import contextlib
import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import a2c_atari
import a3c_async
import adqn_async
import dqn_per_nstep
import ppo_atari
import rainbow_atari
from common import command_line
from common.envs.vector import Envs, seeds
from common.run.launch import launch
from common.run.settings import settle

ROOT = Path(__file__).parent.parent
SCRIPTS = dqn_per_nstep, a2c_atari, adqn_async, a3c_async, ppo_atari, rainbow_atari
DQN, A2C, ADQN, A3C, PPO, RAINBOW = SCRIPTS
REPLAYING, Q_LEARNING, ASYNCHRONOUS = (DQN, RAINBOW), (DQN, RAINBOW, ADQN), (ADQN, A3C)

SMALL = {
    DQN: "--num-envs 4 --learning-starts 64 --buffer-size 2000 --target-network-frequency 100",
    A2C: "--num-envs 4",
    ADQN: "--num-envs 4 --num-workers 1 --target-network-frequency 100",
    A3C: "--num-envs 4 --num-workers 1",
    PPO: "--num-envs 4 --num-steps 5 --num-minibatches 2 --update-epochs 2",
}
SMALL[RAINBOW] = SMALL[DQN]
COMMON = "--env-id CartPole-v1 --hidden-size 32 --total-timesteps 600 --eval-episodes 0 --no-cuda --run-dir run"


def each(*scripts):
    return pytest.mark.parametrize("script", scripts or SCRIPTS, ids=lambda script: script.__name__)


def first_in_ci(name, first, *others):
    """Only --thorough runs the others."""
    return pytest.mark.parametrize(name, [first, *(pytest.param(each, marks=pytest.mark.thorough) for each in others)])


def small(script, extra=""):
    """The words of a quick run. Of two equal flags the later counts, so `extra` has the last say."""
    return shlex.split(f"{COMMON} {SMALL[script]} {extra}")


def imported(path):
    """An edited copy of a script, as a module. Its folder must be on sys.path if it starts workers."""
    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(path).absolute())
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def edited(script, *replacements):
    """A copy of the script in which each of these (old, new) has been replaced."""
    source = Path(script.__file__).read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("edited.py").write_text(source)
    return imported("edited.py")


def network_class(script):
    return script.QNetwork if hasattr(script, "QNetwork") else script.ActorCritic


def main(script, words):
    """The script's last line, in this process. Returns the exit status."""
    with mock.patch.object(sys, "argv", [script.__file__, *words]), mock.patch("gc.freeze"):
        try:
            launch(script.train, script.Args)
        except SystemExit as stop:
            return stop.code
    return 0


def train(script, extra=""):
    words = small(script, extra)
    assert main(script, words) == 0
    return Path(command_line.parse(script.Args, words).run_dir)


def task_for(script, extra=""):
    return settle(command_line.parse(script.Args, small(script, extra)), script.make_env, None)


def make_envs(extra, count=1, **options):
    task = task_for(A2C, extra)
    return Envs(task, seeds(count, task.args.seed), **options)


def add(replay, actions, timestep):
    """As DQN's loop stores a step."""
    replay.add(actions, *DQN.learning_signal(replay.args, timestep), timestep)


def read(folder, name="result.json"):
    return json.loads((Path(folder) / name).read_text())


def rows(folder, key="global_step"):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def column(folder, key):
    return [row[key] for row in rows(folder, key)]


def begun_before_the_oldest(folder):
    """The returns of the episodes that began before the oldest which never ended, in each stretch between resumes."""
    episodes = rows(folder, "episode/start")
    oldest = {row["episode/resume"]: row["episode/oldest_running"] for row in episodes}
    return [row["charts/episodic_return"] for row in episodes if row["episode/start"] < oldest[row["episode/resume"]]]


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoints/step-*.pt"))


def load(path):
    return torch.load(path, weights_only=True)


def same(a, b):
    """Equal bit for bit, through dicts and lists."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b, strict=True))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def command(script, extra=""):
    return [sys.executable, script.__file__, *small(script, extra)]


def run(words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=240, **options)


@contextlib.contextmanager
def started(words, **options):
    """A real process in a session of its own, as under a terminal or a job scheduler."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(words, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def wait_for_step(folder, step):
    def reached():
        with contextlib.suppress(OSError, ValueError, IndexError):
            return rows(folder)[-1]["global_step"] >= step

    wait_until(reached)


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


def commands(page):
    """The words of each command on a page of the docs, as a shell reads them. It finds no programs, so it runs none."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    show = r"""command_not_found_handle() { printf '%s\0' "$@"; echo; }; PATH=/nowhere"""
    lines = run([shutil.which("bash"), "-c", "\n".join([show, *blocks])]).stdout.splitlines()
    return [line.split("\0")[:-1] for line in lines]
