"""The runs of a grid: their commands, folders and needs, all checked before the first one starts."""

import functools
import hashlib
import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.games import GAMES, SETS, atari_game, game_named, suggest_game
from benchmark.grid.job import Job
from common.errors import UsageError

ROOT = Path(__file__).parents[2]  # where the shipped scripts are
OWN_FLAGS = {
    "--env-id": "give --games",
    "--seed": "give --seeds",
    "--run-dir": "give --runs",
    "--exp-name": "the label is the name",
    "--eval-only": "a grid trains",
    "--dry-run": "give it to the grid",
}
PROCESS_BYTES, WORKER_BYTES, EMULATOR_BYTES = 6e8, 2.5e8, 5e6
CUDA_BYTES, GPU_HEADROOM = 1e9, 2e9  # a process's context and workspaces; what a run's buffer leaves free
ACTIVATIONS = 100  # bytes of an update for each byte of one frame a sample, with the Nature network and a stack of 4
COMPRESSION = 9  # of replay frames on disk: the least over the 57 games, in 300 steps of random play. The median is 74.
METRICS_BYTES = 1.0  # for each step


@dataclass
class Cell:
    """One variant on one game with one seed."""

    label: str
    env_id: str
    seed: int
    line: list[str]  # the script and the variant's flags
    config: dict[str, Any]  # what the script's --dry-run printed
    root: Path

    def __str__(self) -> str:
        return f"{self.label}, {self.env_id}, seed {self.seed}"

    @property
    def name(self) -> str:
        """The folder, within the grid's."""
        return f"{folder_name(self.label)}/{folder_name(self.env_id)}/seed-{self.seed}"

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def steps(self) -> int:
        return int(self.config["stop_at"] or self.config["total_timesteps"])

    @property
    def memory(self) -> float:
        """In bytes, roughly, as is `disk`."""
        workers = self.config.get("num_workers", 0)
        processes = PROCESS_BYTES + workers * WORKER_BYTES + self.config["num_envs"] * EMULATOR_BYTES
        weights = (8 + 2 * workers) * self.config["weight_bytes"]
        stored = min(self.config["total_timesteps"], self.config.get("buffer_size", 0))
        return 1.05 * stored * self.config["frame_bytes"] + processes + weights

    @property
    def gpu_memory(self) -> float:
        """What it takes of a GPU that has room. A replay buffer that no GPU could hold stays on the host."""
        config, free = self.config, self.config.get("gpu_free_bytes")
        if not free:
            return 0
        batch = config.get("batch_size") or config["num_envs"] * config.get("num_steps", 1)
        learner = CUDA_BYTES + 8 * config["weight_bytes"] + ACTIVATIONS * batch * config["frame_bytes"]
        frames = min(config["total_timesteps"] * (config["frame_stack"] + 1), config.get("buffer_size", 0))
        with_buffer = learner + frames * config["frame_bytes"] + GPU_HEADROOM
        return (
            with_buffer
            if frames and frames * config["frame_bytes"] + CUDA_BYTES + GPU_HEADROOM < max(free)
            else learner
        )

    @property
    def disk(self) -> float:
        kept, stored = self.config["keep_checkpoints"], min(self.steps, self.config.get("buffer_size", 0))
        frames = min(self.steps, stored + kept * self.config["checkpoint_frequency"]) if stored else 0
        checkpoints = kept * (4 * self.config["weight_bytes"] + 52 * stored)
        return frames * self.config["frame_bytes"] / COMPRESSION + checkpoints + self.steps * METRICS_BYTES

    def job(self) -> Job:
        flags = [f"--env-id={self.env_id}", f"--seed={self.seed}", f"--exp-name={self.label}"]
        words = [sys.executable, *self.line, *flags, f"--run-dir={self.folder}"]
        summary = shlex.join([Path(self.line[0]).name, *self.line[1:], *flags])
        return Job(words, Path.cwd(), self.folder / "output.log", self.folder / "finished.txt", summary)

    def finished(self) -> bool:
        """Has this very command ended well? Any other goes to the script, which resumes or evaluates again."""
        job = self.job()
        ended = job.receipt.exists() and (self.folder / "result.json").exists()
        return ended and job.receipt.read_text() == job.summary


def folder_name(text: str) -> str:
    """Safe on any file system, and different for different texts."""
    if re.fullmatch(r"[A-Za-z0-9][\w-]{0,60}", text, re.ASCII):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:50] or "label"
    return f"{readable}.{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def env_ids(games: list[str], sticky: bool) -> list[str]:
    """A game is a name, a set of names, or a whole id."""
    ids = []
    for word in (word for given in games for word in given.replace(",", " ").split()):
        for game in SETS.get(word.lower(), [word]):
            if name := game_named(game):
                ids.append(f"ALE/{name}-v5" if sticky else f"{name}NoFrameskip-v4")
            elif re.search(r":|-v\d+$", game) and atari_game(game) in (None, *GAMES.values()):
                ids.append(game)
            else:
                cure = suggest_game(game, "give a name, a set or an id")
                raise UsageError(f"--games: {game} is no Atari game; {cure}")
    return list(dict.fromkeys(ids))


def suite(env_id: str) -> str:
    """Atari games have the same frames, defaults and code, so what a script says of one holds for all."""
    return "Atari" if atari_game(env_id) else env_id


def read_variant(label: str, command: str) -> list[str]:
    """The script, as a path, and its flags. A file of the user's comes before a shipped script of the same name."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--variant {label}: {error} in {command}") from None
    script, *flags = (words[1:] if words[:1] in (["python"], ["python3"]) else words) or [""]
    file = Path(script.removesuffix(".py") + ".py").expanduser()
    path = next((place.resolve() for place in (file, ROOT / file) if place.is_file()), None)
    if not path:
        raise UsageError(f'--variant {label}: there is no script {file}; the form is --variant LABEL "SCRIPT FLAGS"')
    for flag in flags:
        if cure := OWN_FLAGS.get(flag.partition("=")[0].replace("_", "-")):
            raise UsageError(f"--variant {label} cannot set {flag}: {cure}")
    return [str(path), *flags]


def describe(label: str, line: list[str], env_id: str) -> dict[str, Any]:
    """The values in force and the sizes, from the script itself."""
    answer = subprocess.run([sys.executable, *line, f"--env-id={env_id}", "--dry-run"], capture_output=True, text=True)
    if answer.returncode:
        raise UsageError(f"--variant {label} on {env_id}: {answer.stderr.strip().removeprefix('error: ')}")
    config: dict[str, Any] = json.loads(next(row for row in answer.stdout.splitlines() if '"frame_bytes"' in row))
    if not config["eval_episodes"]:
        raise UsageError(f"--variant {label} would have no score for the table; raise --eval-episodes above 0")
    return config


def plan(variants: list[tuple[str, str]], ids: list[str], seeds: list[int], root: Path) -> list[Cell]:
    """Seed by seed, so that a grid that is stopped halfway has covered every game."""
    labels = [label for label, _ in variants]
    if not (labels and ids and seeds):
        raise UsageError('a grid needs at least one --variant LABEL "SCRIPT FLAGS", one game and one seed')
    if len({label.lower() for label in labels}) < len(labels) or not all(label.strip() for label in labels):
        raise UsageError(f"each --variant needs a label of its own, in more than case; these are {labels}")
    if not all(0 <= seed < 2**32 for seed in seeds):
        raise UsageError("--seeds must be from 0 to 4294967295")
    lines = {label: read_variant(label, command) for label, command in variants}

    @functools.cache
    def config(label: str, env_id: str) -> dict[str, Any]:
        return describe(label, lines[label], env_id)

    examples = {suite(env_id): env_id for env_id in reversed(ids)}
    return [
        Cell(label, env_id, seed, line, config(label, examples[suite(env_id)]), root)
        for seed in dict.fromkeys(seeds)
        for env_id in ids
        for label, line in lines.items()
    ]
