"""Writes the stored runs of formats 1 to 4, with the code that released each. README.md says what they hold.

python tests/stored/write.py CHECKOUT
"""

import importlib
import json
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

HERE = Path(__file__).resolve().parent
SHARED = "--hidden-size 8 --num-envs 2 --log-frequency 20 --eval-episodes 6 --no-cuda"
SHORT = "--total-timesteps 120"
FAST = "--preset fast --precision float32"
REPLAY = "--learning-starts 10 --batch-size 4 --train-frequency 4 --target-network-frequency 25"
ASYNC = f"{SHORT} --num-workers 1"
BREAKOUT = "--max-episode-steps 150 --eval-epsilon 0.5"
RUNS = {
    "1-dqn-tiny": ("dqn_per_nstep", "Rover", f"{FAST} {REPLAY} --buffer-size 40 --keep-positive 0.5"),
    "1-a3c-board-lstm": ("a3c_async", "Board", f"{ASYNC} --lstm --eval-greedy"),
    "2-a2c-nature": ("a2c_atari", "Rover", f"{SHORT} --norm-rewards --layer-norm --eval-greedy"),
    "2-adqn-tiny-lstm": ("adqn_async", "Planes", f"{FAST} {ASYNC} --lstm --target-network-frequency 25"),
    "2-dqn-breakout": ("dqn_per_nstep", "Breakout", f"{FAST} {SHORT} {REPLAY} --buffer-size 200 {BREAKOUT}"),
    "3-a2c-raw-units": ("a2c_atari", "Plant", f"--preset fast {SHORT} --norm-rewards --noisy"),
    "3-a3c-thin-board": ("a3c_async", "Codes", f"{FAST} {ASYNC} --network thin --eval-greedy"),
    "4-dqn-thin-stack": ("dqn_per_nstep", "Rover", f"{FAST} {SHORT} {REPLAY} --buffer-size 200 --frame-stack 2"),
    "4-adqn-bytes": ("adqn_async", "Table", f"{ASYNC} --layer-norm --target-network-frequency 25"),
}


def thin_out(weights):
    """Switch off all but four filters of each convolution. They get no gradient, so the run compresses well."""
    live_inputs = None
    for name, weight in weights.items():
        if weight.ndim == 4:
            live = torch.zeros(len(weight), dtype=torch.bool)
            live[[0, 5, 10, -1]] = True
            weight[~live] = 0
            if live_inputs is not None:
                weight[:, ~live_inputs] = 0
            weight /= weight.flatten(1).norm(dim=1).max() / 2
            weights[name.replace("weight", "bias")].copy_(torch.where(live, 0.1, -1))
            live_inputs = live
        elif name.endswith("vector.0.weight") and live_inputs is not None:
            weight /= 300  # or a vector in raw units would drown the image
    return weights


def sharpen(weights, preferences):
    """Centre and scale the Q-values or logits, so that the best action depends on the observation."""
    head = "actor" if "actor.bias" in weights else "actions"
    preferences = preferences - preferences.mean(dim=1, keepdim=True)
    gain = 1 / preferences.std(dim=0).mean()
    weights[f"{head}.bias"].sub_(preferences.mean(dim=0)).mul_(gain)
    weights[f"{head}.weight"].mul_(gain)
    return weights


def outputs(script, folder, observations):
    """The network's outputs on a batch of stacks. With an LSTM, also those of a second step from the first's state."""
    from common.observations import Obs

    from common import flags
    from common.run import check_input

    task = check_input(script.Args(**flags.from_json(script.Args, json.loads((folder / "config.json").read_text()))))
    network = (getattr(script, "QNetwork", None) or script.ActorCritic)(task.args, task).eval().requires_grad_(False)
    network.load_state_dict(torch.load(folder / "model.pt"))
    if task.atari_options:
        obs = Obs(as_batch(observations).unsqueeze(-1), torch.zeros(len(observations), 4, 0))
    else:
        frames = zip(*map(task.layout.read, observations), strict=True)
        obs = Obs(*(torch.from_numpy(np.stack(part)) for part in frames))
    if not hasattr(network, "core"):
        values = network(obs)
        return list(values) if isinstance(values, tuple) else [values]
    *first, state = network(obs, torch.zeros(1, 2 * task.args.hidden_size * task.args.lstm))
    return [*first, *(network(obs, state)[:-1] if task.args.lstm else [])]


def as_batch(stacks):
    if isinstance(stacks[0][0], dict):
        return {key: as_batch([[frame[key] for frame in stack] for stack in stacks]) for key in stacks[0][0]}
    return torch.from_numpy(np.array(stacks)).squeeze(1)


def anonymous(info):
    info.uid = info.gid = info.mtime = 0
    info.uname = info.gname = ""
    return None if info.name.endswith(".lock") else info


def write(name, script, task, extra):
    env_id = "BreakoutNoFrameskip-v4" if task == "Breakout" else f"user_tasks:{task}-v0"
    words = f"--env-id {env_id} {SHARED} --seed {1 + list(RUNS).index(name)} {extra}".split()

    def train(more):
        subprocess.run([sys.executable, script.__file__, *words, *more.split()], check=True)

    env = gym.wrappers.AtariPreprocessing(gym.make(env_id)) if task == "Breakout" else gym.make(env_id)
    env.reset(seed=0)
    stack = 4 if task == "Breakout" else 2 if "--frame-stack" in words else 1
    stacks = [[env.step(1 + (i + j) % 2)[0] for j in range(stack)] for i in range(5)]

    if task not in ("Plant", "Table"):
        train("--run-dir start --stop-at 2 --eval-episodes 0")
        weights = thin_out(torch.load("start/model.pt"))
        torch.save(weights, "start/model.pt")
        torch.save(sharpen(weights, outputs(script, Path("start"), stacks)[0]), "start.pt")
        words += ["--load-model", "start.pt"]
    train("--run-dir run --stop-at 60" + " --export-replay" * ("dqn_per" in script.__name__))
    if Path("run/replay.npz").exists():
        Path("run/replay.npz").rename("replay.npz")
    shutil.copytree("run", "later")
    train("--run-dir later --stop-at 120")

    record = {"words": words, "observations": as_batch(stacks)}
    record |= {"outputs": outputs(script, Path("run"), stacks), "later_outputs": outputs(script, Path("later"), stacks)}
    torch.save(record, "record.pt")
    with tarfile.open(HERE / f"format-{name}.tar.xz", "w:xz", preset=6 | lzma.PRESET_EXTREME) as archive:
        for path in filter(os.path.exists, ["run", "record.pt", "replay.npz"]):
            archive.add(path, filter=anonymous)


if __name__ == "__main__":
    sys.path[:0] = [os.path.abspath(sys.argv[1]), str(HERE.parent)]
    os.environ["PYTHONPATH"] = str(HERE.parent)
    version = importlib.import_module("common.folder").FORMAT_VERSION
    for name, (script, task, extra) in RUNS.items():
        if name.startswith(f"{version}-"):
            with tempfile.TemporaryDirectory() as scratch:
                os.chdir(scratch)
                write(name, importlib.import_module(script), task, extra)
