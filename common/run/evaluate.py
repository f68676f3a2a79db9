"""Evaluation: whole episodes, in environments and with seeds of their own."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.envs import vector
from common.envs.task import Task
from common.envs.vector import Envs, Episode, Info, TimeStep
from common.run.logger import as_row
from common.run.progress import LINE_SECONDS, progress_bar, say
from common.run.video import Viewers

MOST_ENVS = 10  # the same on every machine, so that the episodes are too


def policy_of(network: nn.Module) -> tuple[Callable[[TimeStep], Tensor], str]:
    """A script's network has `policy()`: how it acts in evaluation, from a fresh state, and that in a few words."""
    return network.policy()  # type: ignore[operator]


def protocol(network: nn.Module, task: Task) -> dict[str, Any]:
    return task.protocol() | {"eval_policy": policy_of(network)[1]}


@dataclass
class Evaluation:
    episodes: list[Episode]
    keywords: tuple[str, ...]
    videos: list[Path]

    def info(self) -> dict[str, float]:
        """The mean of each of --info-keywords, over the episodes that have it."""
        found = {key: [e.info[key] for e in self.episodes if key in e.info] for key in self.keywords}
        return as_row({key: np.mean(np.array(values, float)) for key, values in found.items() if values})

    def record(self) -> dict[str, Any]:
        return {
            "eval_returns": [episode.episodic_return for episode in self.episodes],
            "eval_lengths": [episode.length for episode in self.episodes],
            "eval_truncated": sum(episode.truncated for episode in self.episodes),
            "eval_info": self.info(),
        }

    def metrics(self) -> dict[str, float]:
        returns = self.record()["eval_returns"]
        summary = {"mean": statistics.fmean, "std": statistics.pstdev, "min": min, "max": max}
        named = {f"return_{name}": function(returns) for name, function in summary.items()}  # type: ignore[operator]
        return {f"eval/{name}": value for name, value in (named | self.info()).items()}

    def __str__(self) -> str:
        mean, std, least, most, *_ = self.metrics().values()
        text = f"mean {mean:,.2f}, std {std:,.2f}, min {least:,.6g}, max {most:,.6g} over {len(self.episodes)} episodes"
        truncated = self.record()["eval_truncated"]
        text += f", {truncated} of them truncated by the time limit" if truncated else ""
        return text + "".join(f"; {key} {value:.3g}" for key, value in self.info().items())


def join(timesteps: list[TimeStep]) -> TimeStep:
    """Several vector environments' time steps as one."""
    if len(timesteps) == 1:
        return timesteps[0]
    joined: dict[str, Any] = {"episodes": []}
    for name in (field.name for field in fields(TimeStep) if field.name not in joined):
        parts = [getattr(timestep, name) for timestep in timesteps]
        joined[name] = Info([i for part in parts for i in part.each]) if name.endswith("info") else torch.cat(parts)
    return TimeStep(**joined)


def evaluate(
    network: nn.Module,
    task: Task,
    cores: int,
    video_stem: Path,
    poll: Callable[[], None] = lambda: None,
    **options: Any,
) -> Evaluation:
    """Play --eval-episodes episodes in `Envs(**options)`. `poll` is called at every step, and may raise to stop them.

    Each environment plays a number fixed beforehand. Taking the first episodes to end would favour short ones.
    """
    args, count = task.args, min(task.args.eval_episodes, MOST_ENVS)
    if task.isolated or (args.num_envs == 1 and not task.atari_options):  # perhaps all that the simulator allows
        count = min(count, args.num_envs)
    quotas = [len(range(env, args.eval_episodes, count)) for env in range(count)]
    played: list[list[Episode]] = [[] for _ in quotas]
    seeds = vector.seeds(count + 1, args.seed, vector.EVALUATION)
    policy, _ = policy_of(network)

    with vector.own_randomness(seeds[-1].item()), torch.no_grad(), contextlib.ExitStack() as stack:
        for module in network.modules():
            stack.callback(setattr, module, "training", module.training)
        network.eval()
        viewers = stack.enter_context(contextlib.closing(Viewers(args, video_stem, task.fps)))
        # Emulators run on threads of their own, so each can be a vector of one, which stops once it has played.
        shares = np.array_split(range(count), count if task.in_cpp else 1)
        vectors = []
        for share in shares:
            envs = Envs(task, seeds[share], cores, training=False, record=0 in share and bool(viewers.open), **options)
            vectors.append(stack.enter_context(contextlib.closing(envs)))
        bar = stack.enter_context(progress_bar("evaluation episodes", args.eval_episodes))
        bar.leave, steps, shown_at = False, 0, time.monotonic()

        latest = [envs.reset() for envs in vectors]
        while busy := [i for i, share in enumerate(shares) if any(len(played[env]) < quotas[env] for env in share)]:
            poll()
            timestep = join(latest)
            if viewers.open and len(played[0]) < quotas[0]:
                viewers.add(vectors[0].backend.render, bool(timestep.episode_start[0]))
            actions = policy(timestep).cpu().split([envs.count for envs in vectors])
            for i in busy:
                vectors[i].send(actions[i])
            for i in busy:
                latest[i] = vectors[i].receive()
                for episode in latest[i].episodes:
                    played[shares[i][episode.env]].append(episode)
            steps += 1
            if time.monotonic() - shown_at > (LINE_SECONDS if bar.disable else 0.5):
                bar.n, shown_at = sum(map(min, map(len, played), quotas, strict=True)), time.monotonic()
                bar.set_postfix_str(status := f"{steps:,} steps in each environment")
                if bar.disable:
                    say(f"Evaluating: {bar.n} of {args.eval_episodes} episodes, after {status}")
    episodes = [episode for own, quota in zip(played, quotas, strict=True) for episode in own[:quota]]
    return Evaluation(episodes, args.info_keywords, viewers.videos)
