"""Finding run folders, and what each says of its run."""

import json
import math
import os
import re
import statistics
from pathlib import Path
from typing import Any

from benchmark.games import atari_game
from common import flags
from common.errors import UsageError
from common.run import folder

MANIFEST = "grid.json"  # the runs that a grid expects
STALE = ".stale"  # where a grid moves runs of other code
NOT_SETTINGS = {
    *("env_id", "seed", "preset", "format_version", "versions", "git_commit", "given_flags", "free_flags", "protocol"),
}
# Runs before format 5 do not list the flags that may change on a resume.
FREE_IN_OLD_RUNS = {*flags.free_flags(flags.Flags), "eval_epsilon", "eval_greedy", "export_replay", "checkpoint_replay"}
IMPLIED: dict[str, list[Any]] = {
    "noop_min": [0],
    "obs_type": ["image", "vector"],
}  # as good as absent, which they are in old runs


def last_step(path: Path) -> int:
    """How far the run in `path` has logged."""
    try:
        with (path / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
            return int([0, *re.findall(rb'"global_step": ?(\d+),', file.read())][-1])
    except FileNotFoundError:
        return 0


def code_history(path: Path, config: dict[str, Any]) -> list[dict[str, Any]]:
    """The versions of the code that the run in `path` has had, oldest first."""
    recorded: Any = folder.read_json(path / "code.json")
    return recorded or [{"hash": None, "git_commit": config.get("git_commit"), "from_step": 0}]


def name_code(history: list[dict[str, Any]]) -> str:
    """Equal for two runs if they had the same code over the same steps. One without a hash goes by its commit."""

    def name(version: dict[str, Any]) -> str:
        commit = version["git_commit"]
        return version["hash"] or (f"commit {short_commit(commit)}" if commit else "unrecorded")

    first, *later = history
    return " then ".join([name(first), *(f"{name(version)} from step {version['from_step']:,}" for version in later)])


def short_commit(commit: str) -> str:
    return commit[:7] + "-dirty" * commit.endswith("-dirty")


class Run:
    """One run folder. `result` is empty if the run is unfinished."""

    def __init__(self, path: Path, config: dict[str, Any], result: dict[str, Any]) -> None:
        self.path, self.config, self.result = path, config, result
        self.label: str = config.get("exp_name") or config["script"]
        self.seed: int = config["seed"]
        self.steps: int = result["global_step"] if result else last_step(path)  # those that were trained
        self.returns: list[float] = result["eval_returns"] if result else []
        self.score = statistics.fmean(self.returns) if self.returns else math.nan
        self.truncated: int | None = result.get("eval_truncated")
        self.history: list[dict[str, Any]] = result.get("code") or code_history(path, config)
        self.code = name_code(self.history)
        if result.get("eval_code") not in (None, self.history[-1]["hash"]):
            self.code += f" evaluated by {result['eval_code']}"
        self.protocol: dict[str, Any] = result["protocol"] if result else config.get("protocol", {})
        self.settings = self.settings_in_force()

        # Another mode or difficulty is another task, to which the game's human and published scores do not apply.
        flavour = ", ".join(f"{key} {self.protocol[key]}" for key in ("mode", "difficulty") if self.protocol.get(key))
        self.atari = atari_game(config["env_id"]) is not None
        self.game: str = (atari_game(config["env_id"]) or config["env_id"]) + (f" ({flavour})" if flavour else "")
        self.suite = "Atari" if self.atari and not flavour else self.game  # tasks that share their settings

    def settings_in_force(self) -> dict[str, Any]:
        """All that can change a score, but for steps and code. What is off or empty is absent, as it is in old runs."""
        ignored = NOT_SETTINGS | set(self.config.get("free_flags", FREE_IN_OLD_RUNS))
        settings = {name: value for name, value in self.config.items() if name not in ignored}
        settings |= self.protocol | {"eval_episodes": len(self.returns)}
        if isinstance(settings.get("env_kwargs"), str):
            settings["env_kwargs"] = json.loads(settings["env_kwargs"])
        return {
            name: value
            for name, value in settings.items()
            if value is not False and value not in (None, [], {}, *IMPLIED.get(name, []))
        }

    @property
    def slack(self) -> float:
        """Runs of one command end less than this apart: asynchronous workers each finish their rollout."""
        return max(self.config.get("num_envs", 1) * self.config.get("num_steps", 1), self.steps / 1000)

    def flaw(self) -> str | None:
        """Why the run has no score."""
        if not self.result:
            return f"is unfinished, at step {self.steps:,}"
        if not self.returns:
            return "has no evaluation episodes"
        return None if math.isfinite(self.score) else f"has a mean evaluation return of {self.score}"


def find_runs(root: Path) -> tuple[list[Run], list[tuple[str, str]]]:
    """Every run that can be read; and the label and the reason for each that is missing, damaged or has no score."""
    runs, left_out = [], []
    expected: dict[Path, dict[str, Any]] = {}
    for name, folders, files in os.walk(root, followlinks=True):
        path = Path(name)
        folders[:] = sorted(set(folders) - {STALE})
        if MANIFEST in files:
            expected |= {path / cell: about for cell, about in (folder.read_json(path / MANIFEST) or {}).items()}
        has_output = "result.json" in files or "metrics.jsonl" in files
        if not has_output and "config.json" not in files:
            continue
        label, where = expected.pop(path, {}).get("label", ""), path.relative_to(root.parent)
        try:
            config = folder.read_json(path / "config.json") or {}
            if "format_version" not in config:
                left_out += [(label, f"{where} has no config.json of a run")] if has_output else []
                continue
            folders.clear()
            label = config.get("exp_name") or config["script"]
            folder.check_format(path, config)
            runs.append(run := Run(path, config, folder.read_json(path / "result.json") or {}))
            if flaw := run.flaw():
                left_out.append((label, f"{where} {flaw}"))
        except UsageError as error:
            left_out.append((label, f"{where} cannot be read: {error}"))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            left_out.append((label, f"{where} cannot be read: its JSON is not a run's ({error!r})"))
    for about in expected.values():
        left_out.append((about["label"], f"{about['label']}, {about['env_id']}, seed {about['seed']} is missing"))
    return runs, left_out
