"""Our scripts and Stable-Baselines3, timed in turns on the same work. Run nothing else meanwhile."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import tyro

from benchmark import runs

Suite = Literal["dqn", "actor-critic", "fast", "sharing", "variants", "cartpole", "carracing"]


@dataclass
class Entry:
    """A command that is timed for `steps` steps after `warm_up` others."""

    name: str
    line: str
    warm_up: int
    steps: int
    beside: list[str] = field(default_factory=list)  # the ratio is to the fastest of these
    cores: int | None = None
    copies: int = 1  # that run at once; their speeds are summed
    environment: dict[str, str] = field(default_factory=dict)
    checkout: Path = runs.ROOT

    def time(self, device: str) -> float:
        if self.name.startswith("SB3"):
            words = [sys.executable, "-m", "benchmark.peer", *self.line.split(), "--device", device]
            words += ["--warm-up", str(self.warm_up), "--steps", str(self.steps)]
            peer = runs.start(
                words,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=runs.ROOT,
                env=os.environ | self.environment,
            )
            return float(runs.finish(peer).split()[-1])
        line = f"{self.line} --stop-at {self.warm_up + self.steps} --log-frequency {self.warm_up} --eval-episodes 0"
        line += "" if "async" in line else f" --device {device}"
        with tempfile.TemporaryDirectory() as scratch:
            folders, options = [Path(scratch, str(copy)) for copy in range(self.copies)], os.environ | self.environment
            commands = [runs.command(line, folder, self.checkout) for folder in folders]
            for process in [runs.start(words, self.cores, env=options) for words in commands]:
                runs.finish(process)
            return sum(runs.speed(folder, self.warm_up) for folder in folders)


def variants(dqn: str, game: str) -> list[Entry]:
    """What a flag costs, beside the same script without it."""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    many_actions = "--env-id BattleZoneNoFrameskip-v4"  # it has 18
    found = []
    for name, line, warm_up, steps, changes in (
        ("DQN", dqn, 1024, 1024, ["--num-envs 1", "--num-envs 128", "--no-grayscale", many_actions]),
        ("A2C", "a2c_atari.py", 1280, 5120, ["--num-envs 128", "--no-grayscale", "--track", many_actions]),
        ("A2C, 1 environment", "a2c_atari.py --num-envs 1", 200, 1000, []),
        ("A3C", "a3c_async.py --num-workers 2", 1600, 8000, ["--lstm"]),
    ):
        line += f" --env-id {game}"
        found.append(Entry(name, line, warm_up, steps))
        found += [Entry(f"{name} {c}", f"{line} {c}", warm_up, steps, [name], environment=offline) for c in changes]
    return found


def entries(suite: Suite, game: str) -> list[Entry]:
    plain = "--no-dueling --no-double-q --n-step 1 --prioritized-replay-alpha 0"
    dqn = "dqn_per_nstep.py --learning-starts 900 --start-e 0.01"  # epsilon is at its final value from the start
    if suite == "dqn":
        return [
            Entry("SB3 DQN", f"dqn --env-id {game} --num-envs 1", 1000, 800),
            Entry("DQN, all four off", f"{dqn} --env-id {game} {plain}", 1000, 1600, ["SB3 DQN"]),
            Entry("DQN, defaults", f"{dqn} --env-id {game}", 1000, 1200, ["SB3 DQN"]),
        ]
    if suite == "actor-critic":
        peer, peers = f"a2c --env-id {game} --num-envs 16", ["SB3 A2C", "SB3 A2C, subprocesses"]
        found = [
            Entry(peers[0], peer, 400, 4000),
            Entry(peers[1], f"{peer} --subprocesses", 400, 4000, environment={"OMP_WAIT_POLICY": "PASSIVE"}),
            Entry("A2C, defaults", f"a2c_atari.py --env-id {game}", 800, 8000, peers),
        ]
        for name, script in (("Async Q", "adqn_async.py"), ("A3C", "a3c_async.py")):
            line = f"{script} --env-id {game}"
            one = Entry(f"{name}, 1 worker x 8, 1 core", f"{line} --num-workers 1 --num-envs 8", 800, 6000, cores=1)
            found += [
                one,
                Entry(f"{name}, 2 workers x 8", f"{line} --num-workers 2", 1600, 12000, [*peers, one.name], cores=2),
            ]
        return found
    if suite == "fast":
        line = f"--env-id {game} --preset fast --network thin"
        return [
            Entry("DQN, fast", f"{dqn} {line}", 1600, 8000),
            Entry("A2C, fast", f"a2c_atari.py {line}", 1600, 16000),
        ]
    if suite == "sharing":
        found = []
        for name, script, warm_up, steps in (("DQN", dqn, 1000, 1000), ("A2C", "a2c_atari.py", 800, 5600)):
            alone = Entry(f"{name}, alone", f"{script} --env-id {game}", warm_up, steps)
            found += [alone, Entry(f"{name}, two at once", alone.line, warm_up, steps, [alone.name], copies=2)]
        return found
    if suite == "variants":
        return variants(dqn, game)
    if suite == "cartpole":
        task = "--env-id CartPole-v1"
        return [
            Entry("SB3 DQN, CartPole", f"dqn {task} --num-envs 4", 1000, 8000),
            Entry("DQN, CartPole", f"{dqn} {task} {plain} --hidden-size 64", 1000, 16000, ["SB3 DQN, CartPole"]),
            Entry("SB3 A2C, CartPole", f"a2c {task} --num-envs 16", 4000, 40000),
            Entry("A2C, CartPole", f"a2c_atari.py {task} --hidden-size 64", 4000, 80000, ["SB3 A2C, CartPole"]),
        ]
    line = "a2c_atari.py --env-id CarRacing-v3 --preset fast --no-center-frames --num-envs 8 --frame-skip 4"
    one = Entry("A2C, CarRacing, 1 core", line, 40, 240, cores=1)
    return [one, Entry("A2C, CarRacing, 2 cores", line, 40, 480, [one.name], cores=2)]


def beside_baseline(entry: Entry, checkout: Path) -> list[Entry]:
    before = replace(entry, name=f"{entry.name}, baseline", beside=[], checkout=checkout)
    return [] if entry.name.startswith("SB3") else [before, replace(entry, beside=[before.name])]


def table(contestants: list[Entry], speeds: dict[str, list[float]]) -> str:
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    lines = ["| Work | Median steps/s | Min to max | Ratio of medians |", "|---|---|---|---|"]
    for entry in contestants:
        peers = [name for name in entry.beside if name.startswith("SB3")]
        others = sorted(peers, key=medians.__getitem__)[-1:] + [name for name in entry.beside if name not in peers]
        ratios = "; ".join(f"{medians[entry.name] / medians[other]:.2f} x {other}" for other in others)
        spread = f"{min(speeds[entry.name]):,.0f} to {max(speeds[entry.name]):,.0f}"
        lines.append(f"| {entry.name} | {medians[entry.name]:,.0f} | {spread} | {ratios} |")
    return "\n".join(lines)


def main(
    suites: tuple[Suite, ...] = ("dqn", "actor-critic"),
    rounds: int = 5,
    game: str = "BreakoutNoFrameskip-v4",
    device: str = "cpu",
    baseline: Path | None = None,
) -> None:
    """Time each suite's commands in turns, and print medians, spread and ratios.

    With --baseline, another checkout of this project takes the place of the peers.
    """
    if not importlib.util.find_spec("stable_baselines3"):
        sys.exit('The peer is not installed: pip install ".[benchmark]", or make setup')
    if rounds < 1:
        sys.exit("--rounds must be 1 or more")
    contestants = [entry for suite in suites for entry in entries(suite, game)]
    if baseline:
        contestants = [each for entry in contestants for each in beside_baseline(entry, baseline.resolve())]
    speeds: dict[str, list[float]] = {entry.name: [] for entry in contestants}
    for number in range(1, rounds + 1):
        for entry in contestants:
            speeds[entry.name].append(entry.time(device))
            print(f"round {number}: {entry.name}: {speeds[entry.name][-1]:,.0f} steps/s", file=sys.stderr)
    print(f"{runs.machine()}; {device}; {rounds} rounds\n\n{table(contestants, speeds)}")


if __name__ == "__main__":
    tyro.cli(main)
