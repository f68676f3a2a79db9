"""ViZDoom, made to behave like any other environment."""

import contextlib
import math
import os
import subprocess
import tempfile
from typing import Any

import gymnasium as gym
import psutil

from common import processes

# Reads the engine's ids, then waits for word that it has closed. If its owner dies instead, the input ends.
JANITOR = """
read pid instance
read closed || kill -9 "$pid"
rm -rf "$1" ${instance:+/dev/shm/ViZDoom*$instance}
"""


def wrap(env: gym.Env[Any, Any], keep_timeout: bool) -> gym.Env[Any, Any]:
    """ViZDoom's own timeout is also a termination, with a blank screen, so an ordinary time limit takes its place."""
    game = env.get_wrapper_attr("game")
    steps = math.ceil(game.get_episode_timeout() / env.get_wrapper_attr("frame_skip"))
    game.set_episode_timeout(0)
    env = gym.wrappers.TransformObservation(Sandboxed(env), in_hundreds, env.observation_space)
    return gym.wrappers.TimeLimit(env, steps) if steps and keep_timeout else env


def in_hundreds(observation: dict[str, Any]) -> dict[str, Any]:
    """Health and ammunition run to 100 or so, which would drown the pixels."""
    return {key: value / 100 if key == "gamevariables" else value for key, value in observation.items()}


class Sandboxed(gym.Wrapper[Any, Any, Any, Any]):
    """Left alone, the engine writes into the current folder, and outlives a process that is killed."""

    janitor: subprocess.Popen[str] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self.janitor:
            return super().reset(seed=seed, options=options)
        game = self.get_wrapper_attr("game")
        for kind in ("scenario", "game"):
            if path := getattr(game, f"get_doom_{kind}_path")():
                getattr(game, f"set_doom_{kind}_path")(os.path.abspath(path))
        home = tempfile.mkdtemp(prefix="vizdoom-")
        with processes.deaf_children(), contextlib.chdir(home):
            self.janitor = subprocess.Popen(
                ["sh", "-c", JANITOR, "janitor", home],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,
            )
            before = set(psutil.Process().children())
            first = super().reset(seed=seed, options=options)  # which starts the engine
            (engine,) = set(psutil.Process().children()) - before
        print(engine.pid, game.get_instance_id(), file=self.janitor.stdin, flush=True)
        return first

    def close(self) -> None:
        super().close()
        if self.janitor:
            self.janitor.communicate("closed\n")
            self.janitor = None
