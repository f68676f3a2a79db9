"""Copies of the metrics in wandb and TensorBoard. Trouble with wandb never costs the training."""

import os
import secrets
import shlex
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from common import processes
from common.errors import RunError
from common.flags import Flags
from common.run import folder

LOAD_SECONDS = 120
CONNECT_SECONDS = 15
UPLOAD_SECONDS = 60
UPLOAD_SECONDS_WHEN_STOPPED = 8  # Slurm kills a job 30 seconds after it asks it to stop
History = Callable[[], Iterator[dict[str, Any]]]  # the rows of metrics.jsonl


def exit_after_signal(number: int) -> NoReturn:
    sys.exit(128 + number)


def run_client(pipe: Connection, options: dict[str, Any], config: dict[str, Any], offline: bool) -> None:
    """wandb's client, in a process of its own. Some of its calls wait for ever on a silent network."""
    import wandb

    pipe.send("loaded")
    options = options | {"config": config, "settings": wandb.Settings(console="off", quiet=True)}
    try:
        if offline or wandb.setup().settings.mode != "online":
            run = wandb.init(**options, mode="offline" if offline else None)
        elif wandb.login(verify=False, prompt=False):
            run = wandb.init(**options, resume="allow")
        else:
            raise RunError("you are not logged in")
        run.define_metric("*", step_metric="global_step")
    except wandb.Error as error:
        raise RunError(str(error)) from None
    pipe.send("connected")

    while isinstance(row := pipe.recv(), dict):
        run.log(row | {"video": wandb.Video(row["video"], format="webm")} if "video" in row else row)
    status = row
    if status > 128:
        run.mark_preempting()  # with a status other than 0, this makes a sweep queue the run again
    run.finish(exit_code=status)
    pipe.send("finished")


class Wandb:
    """One wandb run for the whole life of a run folder."""

    def __init__(
        self, args: Flags, run_dir: Path, config: dict[str, Any], history: History, dropped_through: int
    ) -> None:
        # wandb cannot take rows back. After a kill it has some from beyond the checkpoint, and must not get them twice.
        path = run_dir / "wandb.json"
        if record := folder.read_json(path):
            record["sent_through"] = max(record["sent_through"], dropped_through)
        else:
            record = {"id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6), "sent_through": -1}
        folder.write_json(path, record)
        self.sent_through = record["sent_through"]
        self.upload_later = f"upload it later with: wandb sync {shlex.quote(str(run_dir))}/wandb/*run-*"

        options = {"dir": run_dir, "name": run_dir.name, "group": args.exp_name}
        if "WANDB_SWEEP_ID" not in os.environ:  # an agent names the run and the project itself
            options |= {"id": record["id"], "project": args.wandb_project_name, "entity": args.wandb_entity}
        self.client: processes.Child | None = None
        for offline in (False, True):
            self.client = processes.Child("wandb", run_client, options, config, offline)
            trouble = self.answer(LOAD_SECONDS) or self.answer(CONNECT_SECONDS)
            if not trouble:
                break
            outcome = "the run goes on without it" if offline else f"logging offline; {self.upload_later}"
            print(f"{trouble}; {outcome}", flush=True)

    def answer(self, seconds: float) -> str | None:
        """Wait for the client's next word. If it has none, end it and say why."""
        assert self.client
        try:
            if not self.client.pipe.poll(seconds):
                raise RunError(f"wandb gave no answer in {seconds} s")
            self.client.receive()
        except RunError as error:
            self.client.kill()
            self.client = None
            return str(error)
        return None

    def write(self, row: dict[str, Any]) -> None:
        if row["global_step"] > self.sent_through or "eval/return_mean" in row:
            self.send(row)

    def write_video(self, path: Path, step: int) -> None:
        self.send({"global_step": step, "video": str(path)})

    def send(self, message: dict[str, Any] | int) -> None:
        if not self.client:
            return
        if self.client.can_send(CONNECT_SECONDS):
            self.client.send(message)
        else:
            print(f"{self.answer(0)}; the run goes on without it", flush=True)

    def close(self, status: int) -> None:
        self.send(status)
        if self.client and (trouble := self.answer(UPLOAD_SECONDS_WHEN_STOPPED if status > 128 else UPLOAD_SECONDS)):
            print(f"{trouble}; {self.upload_later}")
        processes.end([self.client] if self.client else [])


class TensorBoard:
    def __init__(self, run_dir: Path, step: int, history: History) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer: Any = SummaryWriter(run_dir / "tensorboard", purge_step=step + 1)  # hides what a kill left behind

    def write(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "global_step" and isinstance(value, int | float):
                self.writer.add_scalar(name, value, row["global_step"])

    def close(self, status: int) -> None:
        self.writer.close()
