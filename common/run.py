"""The life of a run, around a script's loop: start or resume, log, evaluate, save, stop."""

import contextlib
import importlib.util
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, device, envs, flags, folder, machine, video
from common.checkpoint import Checkpoints, Ring, Stateful
from common.envs import Envs, Game
from common.errors import Failed, Refused
from common.evaluate import Evaluation, evaluate, protocol
from common.graphs import Graphed
from common.logger import Logger
from common.processes import StopRequest
from common.task import Task, find_task
from common.tracking import TensorBoard, Wandb

TARGET_WINDOW = 20  # games whose mean must reach --target-return
Network = TypeVar("Network", bound=nn.Module)


def check_input(args: flags.Flags) -> Task:
    """Refuse what is wrong with the flags or the task. Afterwards `args` holds the values in force."""
    flags.check(args)
    task = find_task(args)
    args.center_frames &= bool(task.layout.images)  # presets ask for it whatever the task
    if args.center_frames:
        task.mean_frame = torch.zeros(task.layout.image_shape)  # a new run measures it; saved weights bring their own
    if args.render:
        video.open_display()
    return task


def next_multiple(step: int, frequency: int) -> float:
    return (step // frequency + 1) * frequency if frequency else math.inf


class Run:
    """A script's loop reads:

    with Run(args) as run:
        network = run.prepare(Network(args, run.task))
        run.start(network, optimizer=optimizer)  # everything to save; restored here if the run is resumed
        while run.running():
            ...
            run.record(steps, games)
        run.finish()
    """

    def __init__(self, args: flags.Flags, cpu_only: bool = False, outputs: Sequence[str] = ()) -> None:
        """`outputs` names files that the script writes at the end, without which the run is not finished."""
        self.args, self.task = args, check_input(args)
        self.device = device.pick_device(args, cpu_only)
        self.cores = machine.usable_cores()
        self.threads = self.task.threads(self.cores)
        if args.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise Refused("--tensorboard needs the package of that name: pip install tensorboard")
        args.exp_name = args.exp_name or folder.script_path(args).stem
        args.track = args.track or "WANDB_SWEEP_ID" in os.environ
        self.needs_run_dir = args.run_dir is None
        self.folder = folder.Folder(args, bool(self.task.layout.images) and device.has_bfloat16(self.device))
        self.path = self.folder.path
        self.checkpoints = Checkpoints(self.path, args.keep_checkpoints)
        self.last_step = args.stop_at or args.total_timesteps

        result = folder.read_json(self.path / "result.json")
        finished = result and (result["global_step"] >= self.last_step or result["target_reached"])
        if result and finished and all((self.path / name).exists() for name in outputs):
            print(f"The run in {self.path} is finished, at step {result['global_step']:,}; --eval-only evaluates it.")
            self.folder.release()
            raise SystemExit(0)

        self.step = 0  # agent steps, summed over environments
        self.metrics: dict[str, Tensor | float] = {}  # the latest; read from the device when they are logged
        self.target_reached = False
        self.seconds_before = 0.0
        self.clock_started: float | None = None
        self.logger: Logger
        self.status = 1

    def __enter__(self) -> "Run":
        self.stack = contextlib.ExitStack()
        self.stack.callback(self.folder.release)
        self.stop = self.stack.enter_context(StopRequest())
        self.stack.enter_context(device.arithmetic(self.threads))
        if self.args.center_frames and not self.checkpoints.newest_first():
            self.task.mean_frame = envs.mean_frame(self.task)
        envs.seed_everything(self.args.seed)
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def prepare(self, network: Network) -> Network:
        """The network on the run's device, with the weights of --load-model if the run is new."""
        if self.args.load_model and not self.checkpoints.newest_first():
            checkpoint.load_weights(network, Path(self.args.load_model).expanduser(), "--load-model")
        return network.to(self.device)

    def start(self, network: Any, replay: Ring | None = None, **parts: Stateful) -> None:
        """Name all that a checkpoint holds, restore it from the newest one, and open the logs."""
        self.network, self.replay = network, replay
        self.parts = {"network": network, **parts, **({"replay": replay} if replay else {})}
        config = self.folder.create() | flags.to_json(self.args)
        state = self.checkpoints.load(replay)
        if state:
            self.restore(state)
        elif (self.path / "model.pt").exists():
            raise Refused(f"the run in {self.path} has lost its checkpoints; start a new one from it with --load-model")
        self.saved_at = self.logged_at = self.step
        self.logged_seconds = self.seconds

        print(self.task)
        print(f"{'Resuming' if state else 'Starting'} {self.path} at step {self.step:,}, on {self.device}", flush=True)
        (self.path / "result.json").unlink(missing_ok=True)  # one from --stop-at would say that the run is over
        self.logger = Logger(self.path / "metrics.jsonl", self.step, self.last_step)
        self.stack.callback(lambda: self.logger.close(self.status))
        self.wandb = Wandb(self.args, self.path, config, self.logger.dropped_through) if self.args.track else None
        if self.wandb:
            self.logger.trackers.append(self.wandb)
        if self.args.tensorboard:
            self.logger.trackers.append(TensorBoard(self.path, self.step))

    def make_envs(self) -> Envs:
        """The training environments. A run that is resumed gets new games, not its first ones again."""
        seeds = envs.seeds(self.args.num_envs, self.args.seed, envs.TRAINING, self.step)
        overlap = self.device.type != "cpu" or self.threads < self.cores  # are cores idle while the network learns?
        return self.stack.enter_context(contextlib.closing(Envs(self.task, seeds, self.cores, overlap=overlap)))

    def graphed(
        self, function: Callable[..., Any], optimizer: Optimizer | None = None, on: torch.device | None = None
    ) -> Callable[..., Any]:
        """`function` as a CUDA graph with --cudagraphs, unless its tensors are `on` the host. Use after `start`."""
        on = on or self.device
        return Graphed(function, on, optimizer) if self.args.cudagraphs and on == self.device else function

    @property
    def seconds(self) -> float:
        """Training time, summed over resumes. Start-up and evaluation do not count."""
        return self.seconds_before + (0 if self.clock_started is None else time.perf_counter() - self.clock_started)

    def stop_clock(self) -> None:
        self.seconds_before, self.clock_started = self.seconds, None

    @property
    def next_pause(self) -> int:
        """The step at which `running` next has something to do that needs the learner to stand still."""
        if self.stop.signal or self.target_reached:
            return self.step
        return int(min(self.last_step, self.next_evaluation, self.next_save))

    @property
    def next_save(self) -> float:
        return next_multiple(self.saved_at, self.args.checkpoint_frequency)

    @property
    def next_evaluation(self) -> float:
        return next_multiple(self.logger.evaluated_at, self.args.eval_frequency)

    def running(self) -> bool:
        """Between two rounds of the loop: log, evaluate, save or stop, as is due. False once training is over."""
        over = self.step >= self.last_step or self.target_reached
        self.log_progress(final=over)
        if self.step >= self.next_pause:
            self.stop_if_asked()
            if self.step >= self.next_evaluation and not over:
                self.evaluate()
            if over or self.step >= self.next_save:
                self.save()
        if over:
            self.stop_clock()
        elif self.clock_started is None:
            self.clock_started = time.perf_counter()
        return not over

    def record(self, steps: int, games: list[Game]) -> None:
        """Count these agent steps, and log the games that ended in them."""
        self.step += steps
        for game in games:
            self.log({"charts/episodic_return": game.score, "charts/episodic_length": game.length})
            if self.args.target_return is not None and len(self.logger.scores) >= TARGET_WINDOW:
                margin = (self.logger.recent_score(TARGET_WINDOW) or 0) - self.args.target_return
                self.target_reached |= margin * self.args.reward_scale >= 0  # a cost is reached from above

    def log(self, metrics: dict[str, float]) -> None:
        self.logger.write({"global_step": self.step, "wall_seconds": round(self.seconds, 4), **metrics})

    def log_progress(self, final: bool = False) -> None:
        if self.step >= (self.logged_at + 1 if final else next_multiple(self.logged_at, self.args.log_frequency)):
            speed = (self.step - self.logged_at) / (self.seconds - self.logged_seconds)
            self.logged_at, self.logged_seconds = self.step, self.seconds
            metrics = {"charts/SPS": round(speed, 1), **self.finite_metrics()}
            if (score := self.logger.recent_score(100)) is not None:
                metrics["charts/return_last100"] = score
            self.log(metrics)
        self.logger.show(self.step, self.seconds, final)

    def finite_metrics(self) -> dict[str, float]:
        metrics = {name: value.item() if isinstance(value, Tensor) else value for name, value in self.metrics.items()}
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise self.diverged(f"{name} is {value}")
        return metrics

    def diverged(self, sign: str) -> Failed:
        return Failed(
            f"training diverged: {sign} at step {self.step}; no checkpoint was overwritten. Try a lower --learning-rate"
        )

    def check_learner(self) -> None:
        self.finite_metrics()
        if not all(weights.isfinite().all() for weights in self.network.parameters()):
            raise self.diverged("the weights are NaN or infinite")

    def stop_if_asked(self) -> None:
        if self.stop.signal:
            self.save()
            self.logger.bar.close()
            command = [sys.executable, *sys.argv, *(["--run-dir", str(self.path)] if self.needs_run_dir else [])]
            name = signal.Signals(self.stop.signal).name
            self.logger.say(f"Stopped by {name} and saved at step {self.step:,}. To resume:\n{shlex.join(command)}")
            self.status = 128 + self.stop.signal
            raise SystemExit(self.status)

    def save(self) -> None:
        if self.step > self.saved_at:
            self.check_learner()
            self.logger.sync()
            state = {name: part.state_dict() for name, part in self.parts.items()}
            state |= {
                "wall_seconds": self.seconds,
                "target_reached": self.target_reached,
                "random": torch.get_rng_state(),
            }
            if self.device.type == "cuda":
                state["cuda_random"] = torch.cuda.get_rng_state(self.device)
            self.checkpoints.save(self.step, state, self.replay)
            self.saved_at = self.step

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            if name in state:
                part.load_state_dict(state[name])
            else:
                print(f"The checkpoint was saved without its {name}, which starts afresh")
        self.step, self.seconds_before = state["global_step"], state["wall_seconds"]
        self.target_reached = state["target_reached"]
        envs.seed_everything(envs.seeds(1, self.args.seed, envs.GLOBALS, self.step).item())
        torch.set_rng_state(state["random"])
        if self.device.type == "cuda" and "cuda_random" in state:
            torch.cuda.set_rng_state(state["cuda_random"], self.device)

    def evaluate(self) -> Evaluation:
        self.stop_clock()
        self.check_learner()
        video_stem = self.path / "videos" / f"step-{self.step}"
        evaluation = evaluate(self.network, self.task, self.cores, video_stem, self.stop_if_asked)
        self.logger.say(f"Evaluation at step {self.step:,}: {evaluation}")
        if self.logger.evaluated_at < self.step:
            self.log(evaluation.metrics())
        if self.wandb:
            for path in evaluation.videos:
                self.wandb.write_video(path, self.step)
        return evaluation

    def finish(self) -> None:
        """Write model.pt, evaluate, and write result.json last."""
        self.logger.bar.close()
        if self.target_reached:
            self.logger.say(f"The last {TARGET_WINDOW} games reached --target-return at step {self.step:,}")
        weights = {name: value.cpu() for name, value in self.network.state_dict().items()}
        checkpoint.write(self.path / "model.pt", weights)
        result = {
            "script": self.folder.script,
            "env_id": self.args.env_id,
            "seed": self.args.seed,
            "global_step": self.step,
            "train_seconds": round(self.seconds, 4),
            "eval_returns": self.evaluate().returns if self.args.eval_episodes else [],
            "train_return_last100": self.logger.recent_score(100),
            "stop_at": self.args.stop_at,
            "target_reached": self.target_reached,
            "protocol": protocol(self.network, self.task),
        }
        folder.write_json(self.path / "result.json", result)
        self.logger.say(f"Finished: {self.path / 'result.json'}")
        self.status = 0
