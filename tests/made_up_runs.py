"""Run folders written by hand, for tests of the report."""

import csv
import json
from pathlib import Path

from benchmark.games import RANDOM_AND_HUMAN
from benchmark.report.folders import find_runs
from benchmark.report.variants import sort_runs

RETURN = "charts/episodic_return"
PROTOCOL = {
    "sticky_actions": 0.0,
    "noop_max": 30,
    "fire_at_reset": False,
    "full_action_space": False,
    "terminal_on_life_loss": True,
    "frame_skip": 4,
    "max_episode_steps": 27_000,
    "eval_policy": "sampled",
}
DOPAMINE = {"sticky_actions": 0.25, "noop_max": 0, "terminal_on_life_loss": False}


def write_run(label, game, seed, returns, steps=1000, protocol=(), result=(), rows=None, **config):
    """Unfinished if `returns` is None. By default its 100 training episodes are evenly spaced, and return 1 to 100."""
    path = Path("runs", f"run-{len(list(Path().glob('runs/run-*'))):03d}")
    path.mkdir(parents=True)
    shared = {"script": "a2c_atari", "env_id": game if "-v" in game else f"{game}NoFrameskip-v4", "seed": seed}
    settings = {"exp_name": label, "total_timesteps": steps, "learning_rate": 0.1, "format_version": 1}
    settings |= {"run_dir": str(path), "versions": {"torch": "2.13.0"}, "frame_stack": 4, "clip_rewards": True}
    settings |= {"preset": "fast", "num_envs": 4, "num_steps": 5}
    (path / "config.json").write_text(json.dumps(shared | settings | config))
    if rows is None:
        rows = [{"global_step": steps * i // 100, RETURN: i} for i in range(1, 101)]
    lines = (json.dumps({"wall_seconds": row["global_step"] / 10} | row) + "\n" for row in rows)
    (path / "metrics.jsonl").write_text("".join(lines))
    if returns is not None:
        ending = {"global_step": steps, "eval_returns": returns, "train_return_last100": 5.5}
        ending["protocol"] = PROTOCOL | dict(protocol)
        (path / "result.json").write_text(json.dumps(shared | ending | dict(result)))
    return path


def write_scores(label, scores, **options):
    """A run for each score of each game."""
    for game, values in scores.items():
        for seed, value in enumerate(values):
            write_run(label, game, seed, [value], **options)


def code(*versions):
    """A result's history of code, from hashes and the steps from which they ran."""
    return {"code": [{"hash": name, "git_commit": None, "from_step": step} for name, step in versions]}


def variants(**options):
    runs, left_out = find_runs(Path("runs").resolve())
    return sort_runs(runs, {label for label, _ in left_out}, **options)[0]


def raw(game, *percents):
    random, human = RANDOM_AND_HUMAN[game]
    return [random + (human - random) * percent / 100 for percent in percents]


def records(name):
    return list(csv.DictReader(Path("out", name).read_text().splitlines()))
