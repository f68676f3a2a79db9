"""Our scripts and their peers, timed in turns on the same work. Run nothing else meanwhile."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import tyro

from benchmark import runs

Suite = Literal[
    "dqn",
    "actor-critic",
    "ppo",
    "rainbow",
    "cartpole",
    "minatar",
    "waits",
    "fast",
    "precision",
    "workers",
    "sharing",
    "variants",
    "carracing",
]
PEERS = {"sb3": "stable_baselines3", "tianshou": "tianshou", "pfrl": "pfrl"}  # our module for each, and its package
DQN = "dqn_per_nstep.py --learning-starts 900 --start-e 0.01"  # epsilon is at its final value from the start
RAINBOW = "rainbow_atari.py --learning-starts 900"
PASSIVE = {"OMP_WAIT_POLICY": "PASSIVE"}  # or the peer's threads spin on the cores that its subprocesses need
PLAIN = f"{DQN} --no-dueling --no-double-q --n-step 1 --prioritized-replay-alpha 0"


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
    peer: str | None = None  # whose command `line` is, if not ours
    whole: int = 0  # if it is not 0, the whole command is timed, and takes so many steps

    @property
    def installed(self) -> bool:
        return not self.peer or bool(importlib.util.find_spec(PEERS[self.peer]))

    def time(self, device: str) -> float:
        started = time.perf_counter()
        speed = self.time_peer(device) if self.peer else self.time_ours(device)
        return self.whole / (time.perf_counter() - started) if self.whole else speed

    def time_peer(self, device: str) -> float:
        words = [sys.executable, "-m", f"benchmark.peers.{self.peer}", *self.line.split(), "--device", device]
        words += ["--warm-up", str(self.warm_up), "--steps", str(self.steps)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return float(
            runs.finish(runs.start(words, cwd=runs.ROOT, env=os.environ | self.environment, **pipes)).split()[-1]
        )

    def time_ours(self, device: str) -> float:
        line = f"{self.line} --stop-at {self.warm_up + self.steps} --log-frequency {self.warm_up}"
        line += " --eval-episodes 0" * ("--eval-episodes" not in line) + f" --device {device}" * ("async" not in line)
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
    dqn, task = DQN, f"--env-id {game}"
    if suite == "dqn":
        plain = [
            Entry("SB3 DQN", f"dqn {task} --num-envs 4", 1000, 800, peer="sb3"),
            Entry("Tianshou plain DQN", f"plain {task}", 1000, 800, peer="tianshou"),
            Entry("PFRL plain DQN", f"plain {task}", 1000, 800, peer="pfrl"),
        ]
        full = [
            Entry("Tianshou full DQN", f"full {task}", 1000, 600, peer="tianshou"),
            Entry("PFRL full DQN", f"full {task}", 1000, 600, peer="pfrl"),
        ]
        return [
            *plain,
            Entry("DQN, all four off", f"{PLAIN} {task}", 1000, 1600, [peer.name for peer in plain]),
            *full,
            Entry("DQN, defaults", f"{dqn} {task}", 1000, 1200, [peer.name for peer in full]),
        ]
    if suite == "actor-critic":
        peer, peers = f"a2c {task} --num-envs 16", ["SB3 A2C", "SB3 A2C, subprocesses"]
        found = [
            Entry(peers[0], peer, 400, 4000, peer="sb3"),
            Entry(peers[1], f"{peer} --subprocesses", 400, 4000, environment=PASSIVE, peer="sb3"),
            Entry("A2C, defaults", f"a2c_atari.py {task}", 800, 8000, peers),
        ]
        for name, script in (("Async Q", "adqn_async.py"), ("A3C", "a3c_async.py")):
            line = f"{script} --env-id {game}"
            one = Entry(f"{name}, 1 worker x 8, 1 core", f"{line} --num-workers 1 --num-envs 8", 800, 6000, cores=1)
            found += [
                one,
                Entry(f"{name}, 2 workers x 8", f"{line} --num-workers 2", 1600, 12000, [*peers, one.name], cores=2),
            ]
        return found
    if suite == "ppo":
        peer, peers = f"ppo {task} --num-envs 8", ["SB3 PPO", "SB3 PPO, subprocesses"]
        return [
            Entry(peers[0], peer, 1024, 2048, peer="sb3"),
            Entry(peers[1], f"{peer} --subprocesses", 1024, 2048, environment=PASSIVE, peer="sb3"),
            Entry("PPO", f"ppo_atari.py {task}", 1024, 4096, peers),
        ]
    if suite == "rainbow":
        full = [
            Entry(f"{name} Rainbow", f"rainbow {task}", 1000, 400, peer=name.lower()) for name in ("Tianshou", "PFRL")
        ]
        return [*full, Entry("Rainbow", f"{RAINBOW} {task}", 1000, 1000, [peer.name for peer in full])]
    if suite == "fast":
        line = f"--env-id {game} --preset fast --network thin"
        return [
            Entry("DQN, fast", f"{dqn} {line}", 1600, 8000),
            Entry("A2C, fast", f"a2c_atari.py {line}", 1600, 16000),
        ]
    if suite == "precision":
        found = []
        for name, line, warm_up, steps in (
            ("DQN", dqn, 1000, 1200),
            ("DQN, fast", f"{dqn} --preset fast", 1600, 8000),
            ("A2C", "a2c_atari.py", 800, 8000),
        ):
            exact = Entry(f"{name}, float32", f"{line} {task} --precision float32", warm_up, steps)
            found += [
                exact,
                Entry(f"{name}, bfloat16", f"{line} {task} --precision bfloat16", warm_up, steps, [exact.name]),
            ]
        return found
    if suite == "workers":
        found = []
        for name, script in (("Async Q", "adqn_async.py"), ("A3C", "a3c_async.py")):
            two = Entry(f"{name}, 2 workers", f"{script} {task} --num-workers 2", 1600, 12000)
            found += [two, Entry(f"{name}, 16 workers", f"{script} {task}", 1600, 6000, [two.name])]
        return found
    if suite == "minatar":
        task = "--env-id MinAtar/Breakout-v1"
        return [
            Entry("SB3 DQN, MinAtar", f"dqn {task} --num-envs 4", 1000, 6000, peer="sb3"),
            Entry("DQN, MinAtar", f"{PLAIN} {task} --hidden-size 128", 1000, 8000, ["SB3 DQN, MinAtar"]),
        ]
    if suite == "waits":  # no episode of Pong ends within 500 steps
        found = []
        for name, flags, whole in (
            ("start-up", "", 160),
            ("evaluation", "--eval-episodes 30 --max-episode-steps 500", 15160),
        ):
            flags += " --env-id PongNoFrameskip-v4"
            theirs = Entry(f"SB3 A2C, {name}", f"a2c {flags} --num-envs 16", 80, 80, peer="sb3", whole=whole)
            found += [theirs, Entry(f"A2C, {name}", f"a2c_atari.py {flags}", 80, 80, [theirs.name], whole=whole)]
        return found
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
            Entry("SB3 DQN, CartPole", f"dqn {task} --num-envs 4", 1000, 8000, peer="sb3"),
            Entry("DQN, CartPole", f"{PLAIN} {task} --hidden-size 64", 1000, 16000, ["SB3 DQN, CartPole"]),
            Entry("SB3 A2C, CartPole", f"a2c {task} --num-envs 16", 4000, 40000, peer="sb3"),
            Entry("A2C, CartPole", f"a2c_atari.py {task} --hidden-size 64", 4000, 80000, ["SB3 A2C, CartPole"]),
        ]
    line = "a2c_atari.py --env-id CarRacing-v3 --preset fast --no-center-frames --num-envs 8 --frame-skip 4"
    one = Entry("A2C, CarRacing, 1 core", line, 40, 240, cores=1)
    return [one, Entry("A2C, CarRacing, 2 cores", line, 40, 480, [one.name], cores=2)]


def beside_baseline(entry: Entry, checkout: Path) -> list[Entry]:
    before = replace(entry, name=f"{entry.name}, baseline", beside=[], checkout=checkout)
    return [] if entry.peer else [before, replace(entry, beside=[before.name])]


def table(contestants: list[Entry], speeds: dict[str, list[float]]) -> str:
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    lines = ["| Work | Median steps/s | Min to max | Ratio of medians |", "|---|---|---|---|"]
    for entry in contestants:
        peers = [other.name for other in contestants if other.peer and other.name in entry.beside]
        others = sorted(peers, key=medians.__getitem__)[-1:]
        others += [name for name in entry.beside if name in medians and name not in peers]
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
    if rounds < 1:
        sys.exit("--rounds must be 1 or more")
    contestants = [entry for suite in suites for entry in entries(suite, game)]
    if baseline:
        contestants = [each for entry in contestants for each in beside_baseline(entry, baseline.resolve())]
    missing = sorted({PEERS[entry.peer] for entry in contestants if entry.peer and not entry.installed})
    contestants = [entry for entry in contestants if entry.installed]
    speeds: dict[str, list[float]] = {entry.name: [] for entry in contestants}
    for number in range(1, rounds + 1):
        for entry in contestants:
            speeds[entry.name].append(entry.time(device))
            print(f"round {number}: {entry.name}: {speeds[entry.name][-1]:,.0f} steps/s", file=sys.stderr)
    print(f"{runs.machine()}; {device}; {rounds} rounds\n\n{table(contestants, speeds)}")
    if missing:
        print(f"\nNot installed, so not timed: {', '.join(missing)}. docs/performance.md has the commands.")


if __name__ == "__main__":
    tyro.cli(main)
