"""Evaluation: whole games, in environments and with seeds of their own."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from common import envs
from common.envs import Envs
from common.observations import Obs
from common.task import ENDLESS_GAME_STEPS, Task
from common.video import Film, Window

MOST_ENVS = 10  # the same on every machine, so that the games are too

Policy = Callable[[Obs, Tensor], Tensor]  # actions, from observations and whether each is the first of a game


class Agent(Protocol):
    def policy(self) -> tuple[Policy, str]:
        """How the network plays in evaluation, with no memory of earlier games, and that in a few words."""

    def train(self, mode: bool = True) -> object: ...


def protocol(agent: Agent, task: Task) -> dict[str, Any]:
    """What must be equal for two scores to be compared."""
    options = task.atari_options or {}
    return {
        "sticky_actions": options.get("repeat_action_probability", 0.0),
        "noop_max": options.get("noop_max", 0),
        "fire_at_reset": options.get("use_fire_reset", False),
        "full_action_space": options.get("full_action_space", False),
        "terminal_on_life_loss": task.args.terminal_on_life_loss,
        "frame_skip": task.args.frame_skip,
        "max_episode_steps": task.step_cap or ENDLESS_GAME_STEPS,
        "eval_policy": agent.policy()[1],
    }


@dataclass
class Evaluation:
    returns: list[float]
    videos: list[Path]

    def metrics(self) -> dict[str, float]:
        return {
            "eval/return_mean": statistics.fmean(self.returns),
            "eval/return_std": statistics.pstdev(self.returns),
            "eval/return_min": min(self.returns),
            "eval/return_max": max(self.returns),
        }

    def __str__(self) -> str:
        mean, std, least, most = self.metrics().values()
        return f"mean {mean:,.2f}, std {std:,.2f}, min {least:,.6g}, max {most:,.6g} over {len(self.returns)} games"


def evaluate(
    agent: Agent, task: Task, cores: int, video_stem: Path, poll: Callable[[], None] = lambda: None
) -> Evaluation:
    """Play --eval-episodes games. `poll` is called at every step, and may raise to stop them.

    Each environment plays a number fixed beforehand. Taking the first games to end would favour short ones.
    """
    args = task.args
    count = min(args.eval_episodes, MOST_ENVS)
    quotas = [len(range(env, args.eval_episodes, count)) for env in range(count)]
    scores: list[list[float]] = [[] for _ in quotas]
    seeds = envs.seeds(count + 1, args.seed, envs.EVALUATION)
    policy, _ = agent.policy()

    with envs.own_randomness(seeds[-1].item()), torch.no_grad(), contextlib.ExitStack() as stack:
        agent.train(False)
        stack.callback(agent.train)
        # Emulators run on threads of their own, so each can be a team of one, which stops when it has played its games.
        rosters = np.array_split(range(count), count if task.atari_options else 1)
        teams = [
            Envs(task, seeds[roster], cores, training=False, film=0 in roster and (args.capture_video or args.render))
            for roster in rosters
        ]
        for team in teams:
            stack.callback(team.close)
        camera = teams[0].backend
        film = Film(video_stem, camera.fps)
        viewers: list[Film | Window] = [film] if args.capture_video else []
        viewers += [Window(args.env_id, camera.fps)] if args.render else []
        for viewer in viewers:
            stack.callback(viewer.close)

        latest = [team.reset() for team in teams]
        while busy := [i for i, roster in enumerate(rosters) if any(len(scores[env]) < quotas[env] for env in roster)]:
            poll()
            obs = Obs(*map(torch.cat, zip(*(now.obs for now in latest), strict=True)))
            first = torch.cat([now.first for now in latest])
            for viewer in viewers if len(scores[0]) < quotas[0] else []:
                if first[0]:
                    viewer.cut()
                viewer.add(camera.render())
            actions = policy(obs, first).cpu().split([team.count for team in teams])
            for i in busy:
                teams[i].send(actions[i])
            for i in busy:
                latest[i] = teams[i].receive()
                for game in latest[i].games:
                    scores[rosters[i][game.env]].append(game.score)
    returns = [score for played, quota in zip(scores, quotas, strict=True) for score in played[:quota]]
    return Evaluation(returns, film.paths)
