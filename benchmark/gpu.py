"""The whole proof of the GPU path, in a few minutes and with no network. It writes one small file of results."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

from benchmark import runs, speed

Finding = tuple[str, Any, bool | None]  # what was measured, its value, and whether that passes; None if it is no test
SCRIPTS = {"DQN": "dqn_per_nstep.py --learning-starts 200 --buffer-size 2000", "A2C": "a2c_atari.py"}
MOST_DRIFT = 0.05  # between graphs and eager, as a fraction of how far training moved the weights


@dataclass
class Plan:
    device: str
    compared: tuple[str, ...]  # with eager training
    task: str  # for comparing and timing
    tests: str  # which of tests/test_graphs.py
    scale: float  # of the steps that are timed
    learner: str
    stop_step: int
    least_return: float

    @property
    def graphs(self) -> str:
        """A CPU has none, and runs the same commands without."""
        return f"--device {self.device}" + " --cudagraphs" * (self.device != "cpu")


FULL = Plan("cuda", ("DQN", "A2C"), "BreakoutNoFrameskip-v4", "", 5, "--env-id PongNoFrameskip-v4", 100_000, 15)
SMALL_DQN = "--hidden-size 64 --learning-starts 1000 --target-network-frequency 200 --total-timesteps 20000"
SHORT = Plan("cpu", ("A2C",), "CartPole-v1", "share_one_copy", 0.2, f"--env-id CartPole-v1 {SMALL_DQN}", 4000, 60)


def start(line: str, run_dir: Path) -> subprocess.Popen[str]:
    return runs.start(runs.command(line, run_dir), stderr=subprocess.STDOUT, stdout=subprocess.PIPE)


def tests(plan: Plan, scratch: Path) -> Iterator[Finding]:
    words = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider", f"--basetemp={scratch}/tests"]
    words += ["tests/test_graphs.py", "-k", plan.tests or "not stand-in"]
    done = subprocess.run(words, cwd=runs.ROOT, capture_output=True, text=True)
    lines = (done.stdout + done.stderr).strip().splitlines()
    yield "tests", lines[-20:] if done.returncode else lines[-1], done.returncode == 0


def equal_seeds(plan: Plan, scratch: Path) -> Iterator[Finding]:
    """Rounding differs a little under graphs and Adam magnifies that, so the distance is set beside what was learnt."""
    for name in plan.compared:
        line, eager = f"{SCRIPTS[name]} --env-id {plan.task} --stop-at 800 --eval-episodes 0", f"--device {plan.device}"
        ways = {"eager": eager, "graphs": plan.graphs, "untrained": f"{eager} --learning-rate 1e-30"}
        for process in [start(f"{line} {flags}", scratch / name / way) for way, flags in ways.items()]:
            runs.finish(process)
        weights = [torch.load(scratch / name / way / "model.pt").values() for way in ways]
        trained, graphed, untrained = (torch.cat([tensor.flatten() for tensor in each]) for each in weights)
        drift = ((graphed - trained).norm() / (untrained - trained).norm()).item()
        yield f"{name}: graphs' distance from eager, over the distance trained", drift, drift < MOST_DRIFT


def speeds(plan: Plan, _: Path) -> Iterator[Finding]:
    for name, script, envs, warm_up, steps in ("DQN", speed.DQN, 4, 1000, 800), ("A2C", "a2c_atari.py", 16, 800, 2400):
        steps, task = round(steps * plan.scale), f"--env-id {plan.task}"
        peer = speed.Entry("SB3", f"{name.lower()} {task} --num-envs {envs}", warm_up, steps, peer="sb3")
        theirs = peer.time(plan.device) if peer.installed else None
        yield f"{name}: Stable-Baselines3, steps/s", round(theirs) if theirs else "not installed", None
        for way, flags in {"eager": "", "graphs": plan.graphs}.items():
            if way == "eager" or plan.device != "cpu":
                ours = speed.Entry(name, f"{script} {task} {flags}", warm_up, warm_up + 2 * steps).time(plan.device)
                yield f"{name}: {way}, steps/s", round(ours), None
                if theirs:
                    yield f"{name}: {way}, beside Stable-Baselines3", round(ours / theirs, 2), None


def learning(plan: Plan, scratch: Path) -> Iterator[Finding]:
    """One run of DQN, stopped by SIGTERM on the way."""
    line, folder = f"dqn_per_nstep.py --preset fast {plan.learner} {plan.graphs} --eval-episodes 10", scratch / "learn"
    process = start(line, folder)
    runs.wait_for_step(process, folder, plan.stop_step)
    process.terminate()
    runs.finish(process, 128 + signal.SIGTERM)
    stopped_at, output = runs.last_step(folder), runs.finish(start(line, folder))
    steps = [row["global_step"] for row in runs.rows(folder, "charts/SPS")]
    yield "stopped and resumed at step", stopped_at, "Resuming" in output and steps == sorted(set(steps))

    result = json.loads((folder / "result.json").read_text())
    score = sum(result["eval_returns"]) / 10
    yield f"{result['env_id']}: return, of at least {plan.least_return}", score, score >= plan.least_return
    yield f"{result['env_id']}: seconds of training", round(result["train_seconds"]), None


def main(out: Path = Path("gpu-results.json"), short: bool = False) -> None:
    """Test, compare, time, stop, resume and learn on a GPU. A part that fails does not stop the others.

    Args:
        out: the file of results, which is written again after each finding
        short: the same parts in small, on the CPU, to check this command itself
    """
    if not short and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device here; --short runs a small form of this on the CPU")
    plan, started = SHORT if short else FULL, time.perf_counter()
    about = {"command": shlex.join(["python", "-m", "benchmark.gpu", *["--short"] * short]), "machine": runs.machine()}
    about |= {"device": "cpu" if short else torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    findings: list[dict[str, Any]] = []

    def record(name: str, value: Any, passed: bool | None) -> None:
        findings.append({"name": name, "value": value, "passed": passed, "at": round(time.perf_counter() - started)})
        text = json.dumps(about | {"findings": findings}, indent=1)
        out.write_text(text.replace(str(runs.ROOT), ".").replace(os.path.expanduser("~/"), "~/") + "\n")
        print(f"{'FAILED ' * (passed is False)}{name}: {value}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        for part in tests, equal_seeds, speeds, learning:
            try:
                for finding in part(plan, Path(scratch)):
                    record(*finding)
            except SystemExit as error:  # a command failed
                record(part.__name__, str(error)[-2000:], False)
    failures = sum(finding["passed"] is False for finding in findings)
    print(f"{failures} failed. The results are in {out}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    tyro.cli(main)
