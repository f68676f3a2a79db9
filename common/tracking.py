"""Copies of the metrics in wandb and TensorBoard. Trouble with wandb never costs the training."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import folder
from common.flags import Flags

CONNECT_SECONDS = 15
UPLOAD_SECONDS = 60
UPLOAD_SECONDS_WHEN_STOPPED = 5  # Slurm kills a job 30 seconds after it asks it to stop


class Wandb:
    """One wandb run for the whole life of a run folder."""

    def __init__(self, args: Flags, run_dir: Path, config: dict[str, Any], logged_through: int) -> None:
        # wandb cannot take rows back. After a kill it has some from beyond the checkpoint, and must not get them twice.
        path = run_dir / "wandb.json"
        record = folder.read_json(path) or {"id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6), "through": -1}
        self.skip_through = record["through"] = max(record["through"], logged_through if path.exists() else -1)
        folder.write_json(path, record)

        self.run: Any = None
        with self.harmless():
            self.run = self.connect(args, run_dir, record["id"])
            self.run.config.update(config, allow_val_change=True)
            self.run.define_metric("*", step_metric="global_step")

    def connect(self, args: Flags, run_dir: Path, run_id: str) -> Any:
        import wandb

        settings = wandb.Settings(
            init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS, console="off", quiet=True
        )
        options: dict[str, Any] = {
            "id": run_id,
            "dir": run_dir,
            "name": run_dir.name,
            "group": args.exp_name,
            "settings": settings,
        }
        if "WANDB_SWEEP_ID" not in os.environ:  # an agent names the project itself
            options |= {"project": args.wandb_project_name, "entity": args.wandb_entity}
        if wandb.setup().settings.mode == "online":
            try:
                if wandb.login(timeout=0, verify=False, prompt=False):
                    return wandb.init(resume="allow", **options)
                cause = "you are not logged in"
            except Exception as error:
                cause = str(error).splitlines()[0]
            print(
                f"wandb is offline for this run ({cause}); upload it later with: wandb sync {run_dir}/wandb/offline-*"
            )
            options["mode"] = "offline"
        return wandb.init(**options)

    @contextlib.contextmanager
    def harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(f"wandb failed ({error}); the run goes on without it, and its own files stay complete")
            self.run = None

    def write(self, row: dict[str, Any]) -> None:
        if self.run and (row["global_step"] > self.skip_through or "eval/return_mean" in row):
            with self.harmless():
                self.run.log(row)

    def write_video(self, path: Path, step: int) -> None:
        if self.run:
            import wandb

            with self.harmless():
                self.run.log({"global_step": step, "video": wandb.Video(str(path), format="webm")})

    def close(self, status: int) -> None:
        if self.run:
            with self.harmless():
                if status > 128:
                    self.run.mark_preempting()  # with a status other than 0, this makes a sweep queue the run again
                    self.run._settings.finish_timeout = UPLOAD_SECONDS_WHEN_STOPPED
                self.run.finish(exit_code=status)


class TensorBoard:
    def __init__(self, run_dir: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer: Any = SummaryWriter(run_dir / "tensorboard", purge_step=step + 1)  # hides what a kill left behind

    def write(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "global_step":
                self.writer.add_scalar(name, value, row["global_step"])

    def close(self, status: int) -> None:
        self.writer.close()
