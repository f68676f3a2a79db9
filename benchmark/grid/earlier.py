"""Runs that are in a grid's folder already. Whether the grid can go on with them is settled before any run starts."""

import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal

from benchmark.grid.plan import Cell, describe, folder_name, suite
from benchmark.report.folders import STALE, code_history, last_step, name_code
from common.errors import UsageError
from common.run import folder

PER_RUN = ("env_id", "seed", "run_dir", "versions", "git_commit")  # keys of config.json that a variant does not set


def check(cells: list[Cell], root: Path, stale: Literal["rerun", "keep"] | None) -> list[Path]:
    """Refuse runs of other code, unless `stale` says what to do, and of other hyperparameters. Returns those to move.

    Seeds and games that the command leaves out are checked too: they share a column with those that it names.
    """
    examples = {(cell.label, suite(cell.env_id)): cell for cell in cells}
    other_code: dict[Path, str] = {}
    alike = defaultdict(list)
    for label in dict.fromkeys(cell.label for cell in cells):
        for file in sorted((root / folder_name(label)).glob("*/seed-*/config.json")):
            path, config = file.parent, folder.read_json(file) or {}
            if not (cell := examples.get((label, suite(config.get("env_id", ""))))):
                continue
            history, now = code_history(path, config), cell.config.get("code_hash")
            if any(not version["hash"] or version["hash"] != now for version in history):
                other_code[path] = f"{path.relative_to(root)} had the code {name_code(history)}, and it is now {now}"
            if path not in other_code or stale == "keep":
                shared = json.dumps({key: value for key, value in config.items() if key not in PER_RUN})
                alike[label, suite(cell.env_id), shared].append((path, config))
    if other_code and not stale:
        raise UsageError(
            f"{len(other_code)} of the runs in {root} came from other code: {next(iter(other_code.values()))}. Give "
            "--stale rerun to move them aside and train them again, or --stale keep to go on with them"
        )

    # The script knows what may change on a resume. It is asked about the furthest run of each kind.
    for (label, task, _), runs in alike.items():
        cell, (path, config) = examples[label, task], max(runs, key=lambda run: last_step(run[0]))
        try:
            describe(label, [*cell.line, f"--seed={config['seed']}", f"--run-dir={path}"], config["env_id"])
        except UsageError as error:
            raise UsageError(f"{error}. In a grid, other hyperparameters need another label") from None
    return list(other_code) if stale == "rerun" else []


def move_aside(paths: list[Path], root: Path) -> None:
    """To a folder that the report does not look into."""
    aside = root / STALE / time.strftime("%Y%m%d-%H%M%S")
    for path in paths:
        with folder.lock("the run", path):  # a job that an earlier grid left on Slurm may be training it
            (destination := aside / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(destination)
    if paths:
        print(f"# Moved {len(paths)} runs of other code to {aside}")
