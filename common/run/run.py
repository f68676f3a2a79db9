"""The life of a run, around a script's loop: start or resume, log, evaluate, save, stop."""

import contextlib
import importlib.util
import math
import re
import shlex
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from common import device, flags, graphs, machine
from common.envs import vector
from common.envs.vector import Envs, Episode
from common.errors import RunError, Stopped, UsageError
from common.flags import Flags
from common.processes import PATIENCE_SECONDS, Stalled, StopRequest
from common.run import checkpoint, folder, review, settings, state, video
from common.run.checkpoint import Checkpoints, Ring
from common.run.evaluate import Evaluation, evaluate, protocol
from common.run.logger import Logger, is_wandb_object, on_host
from common.run.progress import say
from common.run.source import Source, script_path
from common.run.tracking import TensorBoard, Wandb

TARGET_WINDOW = 20  # episodes whose mean return must reach --target-return
CAN_DIVERGE = re.compile(r"(.*[/_])?(loss|grad|gradient)(_[^/]*)?")  # other metrics may be NaN
OWN_KEYS = ("random", "cuda_random", "wall_seconds", "target_reached", "stop_at", "global_step", "pieces")
HUNG = f"the environments did not answer within {PATIENCE_SECONDS} s"


def next_multiple(step: int, frequency: int) -> float:
    return (step // frequency + 1) * frequency if frequency else math.inf


class Run[Args: Flags]:
    """A script's `train` reads:

    with Run(args, make_env) as run:
        network = run.prepare(Network(run.args, run.task))
        if run.nothing_to_train:
            return run.finish()
        run.start(network, optimizer=optimizer)  # everything to save; restored here if the run is resumed
        while run.running():
            ...
            run.advance(steps, timestep.episodes)
        return run.finish()
    """

    def __init__(self, args: Args, make_env: settings.MakeEnv, cpu_only: bool = False, reopen: bool = False) -> None:
        """With `reopen`, even a finished run goes through `start`, for a script that wants its saved state."""
        cls, self.given, self.cpu_only = type(args), args.given, cpu_only
        self.folder = folder.Folder(args, script_path(cls).stem)
        self.path, config = self.folder.path, self.folder.config
        if args.eval_only and not config and not args.dry_run:
            raise UsageError(f"--eval-only needs the --run-dir of a run, and {self.path} has no config.json")
        self.task = settings.settle(args, make_env, config)
        self.args: Args = self.task.args  # type: ignore[assignment]  # a copy, with every value in force
        args = self.args
        args.run_dir, args.exp_name = (
            str(self.path),
            args.exp_name or (config or {}).get("exp_name") or self.folder.script,
        )
        self.source = Source(args)

        self.device = torch.device("cpu") if args.dry_run else device.pick_device(args, cpu_only)
        if args.precision == "auto" and not args.dry_run:  # which may be meant for another machine
            args.precision = "bfloat16" if self.task.layout.images and device.has_bfloat16(self.device) else "float32"
        self.cores = machine.usable_cores()
        self.threads = self.task.threads(max(1, self.cores - args.spare_cores))
        if args.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UsageError("--tensorboard needs the package of that name: pip install tensorboard")
        if args.render:
            video.open_display()

        self.checkpoints = Checkpoints(self.path, args.keep_checkpoints)
        self.step, self.last_step = 0, args.stop_at or args.total_timesteps  # agent steps, summed over environments
        self.metrics: dict[str, Any] = {}  # the latest; read from the device when they are logged
        self.target_reached, self.reopen, self.status = False, reopen, 1
        self.seconds_before = 0.0
        self.clock_started: float | None = None
        self.parts: dict[str, Any] = {}
        self.envs = contextlib.ExitStack()

    def __enter__(self) -> Self:
        args, looks = self.args, self.args.dry_run or self.args.eval_only
        with contextlib.ExitStack() as self.stack:
            self.stack.callback(self.folder.release)
            if self.folder.config and not looks:
                self.folder.claim()
            self.result = folder.read_json(self.path / "result.json") or {}
            self.refuse_going_back()
            self.finished = bool(self.result) and (
                self.result["global_step"] >= self.last_step or self.result["target_reached"]
            )
            self.nothing_to_train = looks or (self.finished and not self.reopen)
            self.is_new = not (self.nothing_to_train or self.checkpoints.newest_first())
            self.task.calibrates = self.is_new and not args.load_model
            self.stack.enter_context(device.configure_torch(self.threads))
            vector.seed_everything(args.seed)
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Whatever went wrong, a learner that is still sound is saved."""
        with self.stack:
            if isinstance(error, Stalled):
                self.stop_now(HUNG)
            if isinstance(error, Exception | SystemExit) and self.parts and self.step > self.saved_at:
                with contextlib.suppress(RunError, UsageError):
                    self.save()
                    self.logger.end_progress()
                    say(f"Saved at step {self.step:,}, before the error. To resume:\n{self.resume_command()}")

    def refuse_going_back(self) -> None:
        """A run ends a round past its --stop-at, and may be given that one again. An earlier one would be a lie."""
        stop_at, step = self.args.stop_at, self.result.get("global_step") or self.checkpoints.newest_step()
        behind = stop_at and step > stop_at and not self.args.eval_only
        if behind and (self.result or self.checkpoints.load() or {}).get("stop_at") != stop_at:
            kept = "".join(f"; {path.name} is kept" for path in sorted(self.path.glob("result-step-*.json")))
            raise UsageError(f"--stop-at {stop_at} is behind the run in {self.path}, at step {step:,}{kept}")

    def prepare[Network: nn.Module](self, network: Network) -> Network:
        """The network on the run's device, with the weights of --load-model if the run is new."""
        if self.args.load_model and self.is_new:
            checkpoint.load_weights(network, Path(self.args.load_model).expanduser(), "--load-model")
        self.network: nn.Module = network.to(self.device)
        return network

    def start(self, network: nn.Module, **parts: Any) -> None:
        """Name all that a checkpoint holds, restore it from the newest one, and open the logs.

        A part has a state_dict, or is a container, an array, or an object whose attributes are those. None is skipped.
        """
        self.network = network
        parts = {"network": network} | {name: part for name, part in parts.items() if part is not None}
        for name, part in parts.items():
            if name in OWN_KEYS:
                raise UsageError(f"a checkpoint has a {name} of its own; give that part another name in run.start")
            state.capture(part, name)  # what cannot be saved is refused now
        self.ring = next((part for part in parts.values() if isinstance(part, Ring)), None)
        if saved := self.checkpoints.load(self.ring):
            self.restore(parts, saved)
        elif (self.path / "model.pt").exists() or (self.path / ".saved").exists():
            raise UsageError(
                f"the run in {self.path} has lost its checkpoints; restore them, or start a new --run-dir, from its "
                "model.pt with --load-model if it has one"
            )
        if self.step < self.result.get("global_step", 0) and self.finished:
            raise UsageError(f"the run in {self.path} has lost the checkpoint of its last step")

        print(self.task)
        print(settings.describe(self.args, self.given, resumed=bool(self.folder.config)))
        config = self.folder.create(self.about())
        if not self.finished:
            print(
                f"{'Resuming' if saved else 'Starting'} {self.path} at step {self.step:,}, on {self.device}", flush=True
            )
            self.code = self.source.record(self.path, config, self.step)
            if self.result:  # from an earlier --stop-at; it would say that the run is over
                self.folder.keep_result(self.result["global_step"], with_model=True)
                (self.path / "result.json").unlink()
        self.open_logs()
        self.parts = parts

    def about(self) -> dict[str, Any]:
        """What config.json and --dry-run say of the run."""
        about = {"given_flags": sorted(self.given), "free_flags": flags.free_flags(type(self.args))}
        code = {"git_commit": self.source.git_commit} | ({"code_hash": self.source.hash} if self.args.dry_run else {})
        return flags.to_json(self.args) | about | code | {"protocol": self.task.protocol()}

    def open_logs(self) -> None:
        self.saved_at = self.resumed_at = self.step
        self.lines = deque([(self.step, self.seconds)])  # the latest lines of progress
        self.episode_starts = [self.step] * self.args.num_envs
        self.stop = self.stack.enter_context(StopRequest(self.abandon))
        self.logger = logger = Logger(self.path / "metrics.jsonl", self.step, self.last_step)
        if logger.dropped_through > self.step:
            print(f"Steps up to {logger.dropped_through:,} were not saved; their lines are in metrics-dropped.jsonl")
        self.stack.callback(lambda: logger.close(self.status))
        self.stack.push(self.envs)
        config = (self.folder.config or {}) | flags.to_json(self.args)
        self.wandb = (
            Wandb(self.args, self.path, config, logger.history, logger.dropped_through) if self.args.track else None
        )
        if self.wandb:
            logger.trackers.append(self.wandb)
        if self.args.tensorboard:
            logger.trackers.append(TensorBoard(self.path, self.step, logger.history))

    def make_envs(self) -> Envs:
        """The training environments. A run that is resumed gets new episodes, not its first ones again."""
        seeds = vector.seeds(self.args.num_envs, self.args.seed, vector.TRAINING, self.step)
        overlap = self.device.type != "cpu" or self.threads < self.cores  # are cores idle while the network learns?
        envs = Envs(self.task, seeds, self.cores, overlap=overlap, waiting=self.stop.waiting)
        return self.envs.enter_context(contextlib.closing(envs))

    def graphed(self, function: Callable[..., Any], optimizer: Optimizer | None = None) -> Callable[..., Any]:
        """`function` on the run's device, with its results on the host. With --cudagraphs it is a CUDA graph."""
        if self.args.cudagraphs:
            return graphs.Graphed(function, self.device, optimizer)
        return function if self.device.type == "cpu" else graphs.on_device(function, self.device)

    def running(self) -> bool:
        """Between two rounds of the loop: log, evaluate, save or stop, as is due. False once training is over."""
        over = self.step >= self.last_step or self.target_reached
        self.log_progress(final=over)
        if self.step >= self.next_pause:
            self.stop_if_asked()
            if self.step >= self.next_evaluation and not over:
                # The training environment is open, and --num-envs 1 may be all that the simulator allows.
                self.evaluate(
                    isolated=self.task.isolated or (self.args.num_envs == 1 and self.args.process_per_env is None)
                )
            if over or self.step >= self.next_save:
                self.save()
        if over:
            self.stop_clock()
        elif self.clock_started is None:
            self.clock_started = time.perf_counter()
        return not over

    def advance(self, steps: int, episodes: list[Episode]) -> None:
        """Count these agent steps, and log the episodes that ended in them."""
        self.step += steps
        if not episodes:
            return
        starts = [self.episode_starts[episode.env] for episode in episodes]
        for episode in episodes:
            self.episode_starts[episode.env] = self.step
        when = {"episode/oldest_running": min(self.episode_starts), "episode/resume": self.resumed_at}
        for episode, start in zip(episodes, starts, strict=True):
            row = {"charts/episodic_return": episode.episodic_return, "charts/episodic_length": episode.length}
            row |= {f"charts/{key}": episode.info[key] for key in self.args.info_keywords if key in episode.info}
            self.log(row | {"episode/start": start} | when)
        if self.args.target_return is not None:
            returns = self.logger.returns.latest(TARGET_WINDOW, self.step)
            if len(returns) >= TARGET_WINDOW:  # a cost is reached from above
                self.target_reached |= bool((returns.mean() - self.args.target_return) * self.args.reward_scale >= 0)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Log these now: numbers, arrays as histograms, and for wandb alone its own objects, such as wandb.Image."""
        self.logger.write({"global_step": self.step, "wall_seconds": round(self.seconds, 4), **metrics})

    def write_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        """Write a .npz file into the run's folder, whole or not at all. It says at which global_step."""
        with folder.replacing(self.path / name) as file:
            np.savez_compressed(file, allow_pickle=False, global_step=self.step, **arrays)

    def log_progress(self, final: bool = False) -> None:
        logged_at, _ = self.lines[-1]
        if self.step >= (logged_at + 1 if final else next_multiple(logged_at, self.args.log_frequency)):
            speed = self.measure_speed()
            self.check_losses()
            last_100 = self.logger.returns.mean(100, self.step)
            self.log({"charts/SPS": round(speed, 1), **self.metrics, "charts/return_last100": last_100})
            self.metrics = {name: value for name, value in self.metrics.items() if not is_wandb_object(value)}
        self.logger.show(self.step, self.seconds, final)

    def measure_speed(self) -> float:
        """Steps a second since the last line that is a second old. Workers report in bursts, so less would mislead."""
        now = self.seconds
        self.lines.append((self.step, now))
        while now - self.lines[1][1] >= 1:
            self.lines.popleft()
        step, then = self.lines[0]
        return (self.step - step) / (now - then)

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

    def check_losses(self) -> None:
        for name, value in on_host({k: v for k, v in self.metrics.items() if CAN_DIVERGE.fullmatch(k)}).items():
            if not is_wandb_object(value) and not np.isfinite(value).all():
                raise self.diverged(f"{name} is {np.max(value)}")

    def check_learner(self) -> None:
        self.check_losses()
        if not all(weights.isfinite().all() for weights in self.network.parameters()):
            raise self.diverged("the weights are NaN or infinite")

    def diverged(self, sign: str) -> RunError:
        return RunError(
            f"training diverged: {sign} at step {self.step}; no checkpoint was overwritten. Try a lower --learning-rate"
        )

    def resume_command(self) -> str:
        if Path(sys.argv[0]).resolve() != self.source.script:  # `train` was called from Python
            return shlex.join([sys.executable, str(self.source.script), "--run-dir", str(self.path)])
        return shlex.join(
            [sys.executable, *sys.argv, *([] if self.given.get("run_dir") else ["--run-dir", str(self.path)])]
        )

    def stop_if_asked(self) -> None:
        if self.stop.signal:
            self.stop_now()

    def stop_now(self, trouble: str = "") -> NoReturn:
        self.save()
        self.logger.end_progress()
        cause = signal.Signals(self.stop.signal).name + (f" ({trouble})" if trouble else "")
        say(f"Stopped by {cause} and saved at step {self.step:,}. To resume:\n{self.resume_command()}")
        self.status = 128 + self.stop.signal
        raise Stopped(self.stop.signal) from None

    def abandon(self) -> None:
        """From another thread, while the run's own hangs in an environment."""
        with contextlib.suppress(Stopped):
            self.stop_now(HUNG)
        self.logger.close(self.status)

    def save(self) -> None:
        if self.step > self.saved_at:
            self.check_learner()
            self.logger.sync()
            saved = {"wall_seconds": self.seconds, "target_reached": self.target_reached, "stop_at": self.args.stop_at}
            random = {"random": torch.get_rng_state()}
            if self.device.type == "cuda":
                random["cuda_random"] = torch.cuda.get_rng_state(self.device)
            parts, refusals = {}, []
            for name, part in self.parts.items():
                try:
                    parts[name] = state.capture(part, name)
                except UsageError as error:  # it has changed since the start, and must not cost the others
                    refusals.append(error)
            self.checkpoints.save(self.step, parts | saved | random, self.ring)
            (self.path / ".saved").touch()  # from now on, a folder without checkpoints has lost them
            self.saved_at = self.step
            if refusals:
                raise RunError(f"{refusals[0]}. All else was saved, at step {self.step}")

    def restore(self, parts: dict[str, Any], saved: dict[str, Any]) -> None:
        for name, part in parts.items():
            if name not in saved:
                print(f"The checkpoint was saved without its {name}, which starts afresh")
                continue
            try:
                state.restore(part, saved[name])
            except (RuntimeError, ValueError, KeyError) as error:
                cause = checkpoint.brief(error)
                raise UsageError(f"the {name} saved in {self.path} does not fit this code's: {cause}") from error
        self.step, self.seconds_before = saved["global_step"], saved["wall_seconds"]
        self.target_reached = saved["target_reached"]
        vector.seed_everything(vector.seeds(1, self.args.seed, vector.GLOBALS, self.step).item())
        torch.set_rng_state(saved["random"])
        if self.device.type == "cuda" and "cuda_random" in saved:
            torch.cuda.set_rng_state(saved["cuda_random"], self.device)

    def evaluate(self, **options: Any) -> Evaluation:
        self.stop_clock()
        self.check_learner()
        stem, waiting = self.path / "videos" / f"step-{self.step}", self.stop.waiting
        evaluation = evaluate(self.network, self.task, self.cores, stem, self.stop_if_asked, waiting=waiting, **options)
        say(f"Evaluation at step {self.step:,}: {evaluation}")
        if self.logger.evaluated_at < self.step or self.finished:
            self.log(evaluation.metrics())
        for path in evaluation.videos:
            if self.wandb:
                self.wandb.write_video(path, self.step)
        return evaluation

    def finish(self) -> dict[str, Any]:
        """Write model.pt, evaluate, and write result.json last. Returns what that holds."""
        args = self.args
        if args.dry_run:
            return review.dry_run(self.network, self.task, self.about(), self.cpu_only)
        if args.eval_only:
            return review.eval_only(
                self.network, self.task, self.path, self.folder.config or {}, self.source.hash, self.cores
            )
        if self.finished:
            return self.revisit()
        self.logger.end_progress()
        self.envs.close()
        if self.target_reached:
            say(f"The last {TARGET_WINDOW} episodes reached --target-return at step {self.step:,}")
        checkpoint.write(
            self.path / "model.pt", {name: value.cpu() for name, value in self.network.state_dict().items()}
        )
        self.result = {
            "script": self.folder.script,
            "env_id": args.env_id,
            "seed": args.seed,
            "global_step": self.step,
            "train_seconds": round(self.seconds, 4),
            "train_return_last100": self.logger.returns.mean(100, self.step),
            "stop_at": args.stop_at,
            "target_reached": self.target_reached,
            "code": self.code,
        }
        return self.write_result(self.evaluate() if args.eval_episodes else Evaluation([], (), []))

    def write_result(self, evaluation: Evaluation) -> dict[str, Any]:
        self.result |= evaluation.record() | {
            "protocol": protocol(self.network, self.task),
            "eval_code": self.source.hash,
        }
        folder.write_json(self.path / "result.json", self.result)
        say(f"Finished: {self.path / 'result.json'}")
        for key in self.args.info_keywords:
            if evaluation.episodes and key not in self.result["eval_info"]:
                say(f"--info-keywords: no episode's info had {key}; the last had {list(evaluation.episodes[-1].info)}")
        self.status = 0
        return self.result

    def revisit(self) -> dict[str, Any]:
        """A finished run takes a new label or tracker, and is evaluated again if the flags ask for something new."""
        args, result = self.args, self.result
        print(f"The run in {self.path} is finished, at step {result['global_step']:,}")
        if any(version["hash"] != self.source.hash for version in result.get("code", [])[-1:]):
            print("Other code than this trained it, and its result is that code's; to train again, use a new --run-dir")
        # --run-dir alone, or with a label or a tracker, asks for no evaluation.
        asks = self.given.keys() - flags.free_flags(type(args)) or any(name.startswith("eval_") for name in self.given)
        asked = args.eval_episodes, protocol(self.network, self.task)["eval_policy"]
        outdated = args.eval_episodes and (
            (asks and asked != (len(result["eval_returns"]), result["protocol"]["eval_policy"]))
            or not set(args.info_keywords) <= set(result.get("eval_info", ()))
            or (args.capture_video and not any(self.path.glob(f"videos/step-{result['global_step']}-[eg]*")))
            or args.render
        )
        self.folder.create(self.about())
        if not self.parts and (outdated or args.track or args.tensorboard):
            self.step, self.seconds_before = result["global_step"], result["train_seconds"]
            self.open_logs()
        if outdated:
            self.envs.close()
            checkpoint.load_weights(self.network, self.path, "--run-dir")
            evaluation = self.evaluate()
            self.folder.keep_result(self.step, with_model=False)
            return self.write_result(evaluation)
        self.status = 0
        return result
