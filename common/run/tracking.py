"""Copies of metrics.jsonl in wandb and TensorBoard. Trouble with wandb never costs the training."""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from common import processes
from common.errors import RunError
from common.flags import Flags
from common.run import folder

if TYPE_CHECKING:
    import wandb

Row = dict[str, Any]
History = Callable[[], Iterable[Row]]  # the rows of metrics.jsonl

LOAD_SECONDS = 120
CONNECT_SECONDS = 15
UPLOAD_SECONDS = 60
UPLOAD_SECONDS_WHEN_STOPPED = 8  # Slurm and wandb's agent kill a job 30 seconds after they ask it to stop
QUERY_SECONDS = 3
EMPTY_LOG_BYTES = 7
STOP_QUERY = """query RunStopped($entity: String, $project: String, $name: String!) {
    project(name: $project, entityName: $entity) { run(name: $name) { stopped shouldStop } }
}"""

pruned = threading.Event()  # a sweep, or someone at its Stop button, has ended this run


def exit_after_signal(number: int) -> NoReturn:
    """A sweep's agent counts any status above 0 as a failure, and gives up after a few."""
    sys.exit(0 if pruned.is_set() else 128 + number)


def checksum(row: Row) -> int:
    """What a tracker knows its last row by. wandb's own objects do not count, since metrics.jsonl lacks them."""
    stored = {name: value for name, value in row.items() if isinstance(value, int | float | dict)}
    return zlib.crc32(json.dumps(stored).encode())


def rows_after(last_row: int | None, history: History) -> list[Row] | None:
    """The rows after the one with this checksum. None if there is no such row: a resume may have dropped it."""
    rows: list[dict[str, Any]] | None = None
    for row in history():
        if last_row is not None and checksum(row) == last_row:
            rows = []
        elif rows is not None:
            rows.append(row)
    return rows


class TensorBoard:
    def __init__(self, run_dir: Path, step: int, history: History) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Only `close` writes this file, so after a kill the events are hidden and written anew from metrics.jsonl.
        self.path = run_dir / "tensorboard" / "last_row.json"
        self.last_row = (folder.read_json(self.path) or {}).get("last_row")
        self.path.unlink(missing_ok=True)
        missing = rows_after(self.last_row, history)
        self.writer: Any = SummaryWriter(self.path.parent, purge_step=0 if missing is None else step + 1)
        for row in history() if missing is None else missing:
            self.write(row)

    def write(self, row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, dict):
                self.write_histogram(name, np.array(value["counts"]), np.array(value["edges"]), row["global_step"])
            elif isinstance(value, int | float) and name != "global_step":
                self.writer.add_scalar(name, value, row["global_step"])
        self.last_row = checksum(row)

    def write_histogram(self, name: str, counts: np.ndarray, edges: np.ndarray, step: int) -> None:
        centres = (edges[:-1] + edges[1:]) / 2
        moments = counts.sum(), counts @ centres, counts @ centres**2
        self.writer.add_histogram_raw(name, edges[0], edges[-1], *moments, edges[1:].tolist(), counts.tolist(), step)

    def close(self, status: int) -> None:
        self.writer.close()
        folder.write_json(self.path, {"last_row": self.last_row})


class Wandb:
    """One wandb run for the whole life of a run folder. wandb.json names it, and the last row that it was given."""

    def __init__(
        self, args: Flags, run_dir: Path, config: dict[str, Any], history: History, dropped_through: int
    ) -> None:
        record = open_record(args, run_dir, history, dropped_through)
        self.upload_later = f"upload it with: wandb sync --include-online {shlex.quote(str(run_dir.absolute()))}/wandb"
        self.client: processes.Child | None = None
        self.offline = False
        hears_signals = threading.current_thread() is threading.main_thread()
        for offline in (False, True):
            self.client = processes.Child("wandb", run_client, run_dir, args.exp_name, config, offline, hears_signals)
            if not (trouble := self.wait(LOAD_SECONDS)):
                break
            outcome = "the run goes on without it" if offline else f"logging offline; {self.upload_later}"
            print(f"{trouble}; {outcome}", flush=True)

        # wandb cannot take rows back. After a kill it has some from beyond the checkpoint, and gets no second set.
        missing = rows_after(record["last_row"], history)
        self.sent_through = record["sent_through"] if missing is None else -1
        for row in history() if missing is None else missing:
            if row["global_step"] > self.sent_through:
                self.send(row)

    def wait(self, seconds: float) -> str | None:
        """Wait until the client is done. If it fails or takes too long, end it and say why."""
        assert self.client
        try:
            while self.client.pipe.poll(seconds):
                match self.client.receive():
                    case "done":
                        return None
                    case "offline":
                        self.offline = True
                    case "pruned":
                        pruned.set()
                    case "connecting":
                        seconds = CONNECT_SECONDS
                    case "uploading":
                        seconds = UPLOAD_SECONDS
            raise RunError(f"wandb gave no answer in {seconds} s")
        except RunError as error:
            self.client.kill()
            self.client = None
            return str(error)

    def write(self, row: Row) -> None:
        if row["global_step"] > self.sent_through or "eval/return_mean" in row:
            self.send(row)

    def write_video(self, path: Path, step: int) -> None:
        self.send({"global_step": step, "video": path})

    def send(self, message: Row | int) -> None:
        if not self.client:
            return
        if self.client.can_send(CONNECT_SECONDS):
            self.client.send(message)
        else:
            print(f"{self.wait(0)}; the run goes on without it", flush=True)

    def close(self, status: int) -> None:
        self.send(status)
        if self.client and (trouble := self.wait(UPLOAD_SECONDS_WHEN_STOPPED if status > 128 else UPLOAD_SECONDS)):
            print(f"{trouble}; {self.upload_later}")
        elif self.offline:
            print(f"wandb logged offline; {self.upload_later}")
        processes.end([self.client] if self.client else [])


def open_record(args: Flags, run_dir: Path, history: History, dropped_through: int) -> dict[str, Any]:
    """wandb.json. The first start chooses the run's id and project; a sweep's agent names them itself."""
    path = run_dir / "wandb.json"
    place = {"project": args.wandb_project_name, "entity": args.wandb_entity}
    if "WANDB_SWEEP_ID" in os.environ:
        place = {"project": os.environ.get("WANDB_PROJECT"), "entity": os.environ.get("WANDB_ENTITY")}
    record = folder.read_json(path) or {}
    if record and "last_row" not in record:  # from version 0.4, whose offline logs replace each other when uploaded
        logs = logs_to_upload(run_dir, record["id"])
        steps = [record["sent_through"], dropped_through, *(row["global_step"] for row in history())]
        record = {} if any("offline" in log.parent.name for log in logs) else record | {"sent_through": max(steps)}
        for log in logs:
            mark_uploaded(log)
    run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
    record = {"id": run_id, **place, "sent_through": -1, "last_row": None} | record
    if not place.items() <= record.items():
        print(f"The run stays in the wandb project {record['project']}; to upload it elsewhere, delete {path}")
    folder.write_json(path, record)
    return record


def logs_to_upload(run_dir: Path, run_id: str) -> list[Path]:
    """wandb keeps a log of each start of the run."""
    logs = run_dir.glob(f"wandb/*run-*/run-{run_id}.wandb")
    return [log for log in logs if not log.with_suffix(".wandb.synced").exists()]


def mark_uploaded(log: Path) -> None:
    """As `wandb sync` does, so that it skips this log."""
    log.with_suffix(".wandb.synced").touch()


# The rest runs in a process of its own, because some of wandb's calls wait for ever on a silent network.


def run_client(
    pipe: Connection, run_dir: Path, group: str, config: dict[str, Any], offline: bool, hears_signals: bool
) -> None:
    import wandb

    stop_button = threading.Event()
    record = json.loads((run_dir / "wandb.json").read_text())
    for log in logs_to_upload(run_dir, record["id"]):
        if log.stat().st_size <= EMPTY_LOG_BYTES:  # left by a kill; `wandb sync` would refuse them all
            log.unlink()

    pipe.send("connecting")
    mode = "offline" if offline else wandb.setup().settings.mode
    online = mode == "online"
    settings = wandb.Settings(
        console="off",
        quiet=True,
        silent=not online,  # its own advice is to upload this log alone
        stop_fn=stop_button.set,
        x_transaction_log_flush_interval=0.1,  # the seconds of rows that a kill may lose
    )
    options: dict[str, Any] = {"dir": run_dir, "name": run_dir.name, "group": group, "config": config}
    options |= {"settings": settings, "mode": mode}
    if "WANDB_SWEEP_ID" not in os.environ:
        options |= {name: record[name] for name in ("id", "project", "entity")}
    try:
        if online:
            catch_up(pipe, run_dir, record["id"])
        run = wandb.init(**options, resume="allow")
        run.define_metric("*", step_metric="global_step")
    except wandb.Error as error:
        raise RunError(str(error)) from None
    if hears_signals and not (run.resumed and is_stopped(run)):  # that press was meant for an earlier start
        threading.Thread(target=signal_when, args=(stop_button, os.getppid()), daemon=True).start()
    if run.offline:
        pipe.send("offline")
    pipe.send("done")

    try:
        status = log_rows(pipe, run, run_dir / "wandb.json", record)
    except EOFError:  # the training was killed; left to itself, wandb would call the run finished
        status = 1
    stopped = status > 128 and online and is_stopped(run)  # an agent's SIGTERM looks the same as a scheduler's
    if stopped and run.sweep_id:
        pipe.send("pruned")
        status = 0
    if status > 128 and not stopped:
        run.mark_preempting()  # with a status other than 0, this makes a sweep queue the run again
    log = Path(run.settings.sync_file)
    run.finish(exit_code=status)
    if online:
        mark_uploaded(log)
    pipe.send("done")


def signal_when(pressed: threading.Event, pid: int) -> None:
    pressed.wait()
    os.kill(pid, signal.SIGTERM)


def catch_up(pipe: Connection, run_dir: Path, run_id: str) -> None:
    """Upload earlier logs first. Out of turn they would leave the run with a stale summary and state."""
    import wandb

    logs = logs_to_upload(run_dir, run_id)
    if not wandb.login(verify=bool(logs), prompt=False):
        raise RunError("you are not logged in")
    if logs:
        pipe.send("uploading")
        command = [sys.executable, "-m", "wandb", "sync", "--include-online", *map(str, logs)]
        subprocess.run(command, env=os.environ | {"WANDB_DIR": str(run_dir)})
        if logs_to_upload(run_dir, run_id):  # its status is 0 even so
            raise RunError("the run's earlier logs could not be uploaded")
        pipe.send("connecting")


def log_rows(pipe: Connection, run: wandb.Run, path: Path, record: dict[str, Any]) -> int:
    """Log rows until the exit status comes. wandb.json is kept up to date in place, with one short write a row."""
    with path.open("r+b", buffering=0) as file:
        while isinstance(row := pipe.recv(), dict):
            try:
                run.log({name: to_wandb(value) for name, value in row.items()})
            except (OSError, TypeError, ValueError) as error:  # such as one wandb.Image logged twice
                print(f"wandb took only the numbers of {', '.join(row)}: {error}", flush=True)
                run.log({name: value for name, value in row.items() if isinstance(value, int | float)})
            is_video = isinstance(row.get("video"), Path)
            if row["global_step"] >= record["sent_through"] and not (is_video or run.disabled):
                record |= {"sent_through": row["global_step"], "last_row": checksum(row)}
                os.pwrite(file.fileno(), json.dumps(record).encode().ljust(512), 0)
    return row


def to_wandb(value: Any) -> Any:
    import wandb

    if isinstance(value, dict):
        return wandb.Histogram(np_histogram=(value["counts"], value["edges"]))
    return wandb.Video(str(value), format="webm") if isinstance(value, Path) else value


def is_stopped(run: wandb.Run) -> bool:
    """Whether the server has told the run to stop. wandb's client learns of it too late: up to 30 seconds after."""
    import requests

    query: Any = {"query": STOP_QUERY, "variables": {"entity": run.entity, "project": run.project, "name": run.id}}
    url, login = f"{run.settings.base_url}/graphql", ("api", run.settings.api_key or "")
    try:
        reply = requests.post(url, json=query, auth=login, timeout=QUERY_SECONDS).json()
        return any(reply["data"]["project"]["run"].values())
    except requests.RequestException, KeyError, TypeError, AttributeError:
        return False
