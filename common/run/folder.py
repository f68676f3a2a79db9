"""The run folder: its name, its lock, and the files that are written whole or not at all."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from common import flags
from common.errors import RunError, UsageError

FORMAT_VERSION = 5
PACKAGES = (
    "torch",
    "numpy",
    "gymnasium",
    "ale-py",
    "opencv-python-headless",
    "vizdoom",
    "box2d-py",
    "minatar",
    "minigrid",
)
RUN_FILES = ("metrics.jsonl", "checkpoints", "model.pt", "result.json", "code.json", "source")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Whatever happens meanwhile, `path` ends up with all of its old bytes or all of the new."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise RunError(f"cannot write {path}: {error.strerror}; earlier checkpoints are whole") from None


def write(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, content: object) -> None:
    write(path, (json.dumps(content, indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in `path`, or None if there is no such file."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    return content


def check_format(path: Path, content: dict[str, Any]) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {content['format_version']}, and this release reads {FORMAT_VERSION}; upgrade it"
        )


def read_config(path: Path, script: str) -> dict[str, Any] | None:
    """The config.json of the run in `path`, if there is one."""
    config = read_json(path / "config.json")
    if config is not None:
        if "format_version" not in config:
            raise UsageError(f"--run-dir {path} has a config.json that is not a run's; choose another folder")
        check_format(path, config)
        if config["script"] != script:
            raise UsageError(
                f"--run-dir {path} holds a run of {config['script']}.py; use that script, or another folder"
            )
    return config


def lock(flag: str, path: Path, name: str = ".lock") -> IO[str]:
    """Make and claim the folder `path`, until the file that is returned is closed or this process ends in any way."""
    try:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        file = (path / name).open("w")
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror}; choose another folder") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UsageError(f"{flag} {path} is in use by another process; stop that one, or choose another") from None
    except OSError as error:  # some cluster file systems are mounted without locks
        print(f"{path} cannot be locked ({error.strerror}): take care to start only one run in it")
    return file


class Folder:
    """Nothing is written before `create`, so input that is refused leaves no trace."""

    def __init__(self, args: flags.Flags, script: str) -> None:
        """The folder is --run-dir or, under runs/, the sweep's name for this run or a new one."""
        name = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        name = name or f"{args.env_id}__{args.exp_name or script}__{args.seed}__{stamp}"
        self.path = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)[-200:])).expanduser()
        self.script, self.config = script, read_config(self.path, script)
        self.lock: IO[str] | None = None
        if not self.config and (taken := [name for name in RUN_FILES if os.path.exists(self.path / name)]):
            raise UsageError(f"--run-dir {self.path} has a {taken[0]} and no config.json; choose another folder")

    def claim(self) -> None:
        self.lock = self.lock or lock("--run-dir", self.path)

    def create(self, config: dict[str, Any]) -> dict[str, Any]:
        """Write config.json for a new run. A run that is resumed keeps its first one, but for its label."""
        self.claim()
        if not self.config:
            if (self.path / "config.json").exists():
                raise UsageError(f"--run-dir {self.path} was just taken by another process; choose another folder")
            installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
            versions = {"python": sys.version.split()[0], **installed}
            self.config = config | {"script": self.script, "format_version": FORMAT_VERSION, "versions": versions}
            write_json(self.path / "config.json", self.config)
        elif self.config["exp_name"] != config["exp_name"]:
            self.config["exp_name"] = config["exp_name"]
            write_json(self.path / "config.json", self.config)
        return self.config

    def keep_result(self, step: int, with_model: bool) -> None:
        """Copy result.json, which is about to be outdated, to result-step-N.json, and model.pt likewise."""
        names = (f"result-step-{step}{f'-{count}' * (count > 1)}.json" for count in itertools.count(1))
        kept = next(self.path / name for name in names if not (self.path / name).exists())
        write(kept, (self.path / "result.json").read_bytes())
        if with_model and (self.path / "model.pt").exists():
            with (self.path / "model.pt").open("rb") as model, replacing(self.path / f"model-step-{step}.pt") as copy:
                shutil.copyfileobj(model, copy)

    def release(self) -> None:
        if self.lock:
            self.lock.close()
