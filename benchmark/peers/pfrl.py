"""PFRL's DQN, fed from Gymnasium's Atari environments: its own wrappers need the older gym."""

from collections import deque
from typing import Any, Literal

import gymnasium
import numpy as np
import pfrl
import torch
import tyro
from pfrl.wrappers.atari_wrappers import LazyFrames

from benchmark.peers import print_speed


class Game:
    """Its observations share their frames, as those of PFRL's own wrappers do."""

    def __init__(self, env_id: str) -> None:
        self.env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ale_py:{env_id}"))
        self.reset()

    def reset(self) -> None:
        self.frames = deque([self.env.reset()[0][None]] * 4, maxlen=4)
        self.obs = LazyFrames(list(self.frames), stack_axis=0)

    def step(self, action: int) -> tuple[Any, float, bool, bool]:
        frame, reward, terminated, truncated, _ = self.env.step(action)
        self.frames.append(frame[None])
        self.obs = final_obs = LazyFrames(list(self.frames), stack_axis=0)
        if terminated or truncated:
            self.reset()
        return final_obs, np.sign(float(reward)), terminated, truncated


def main(
    kind: Literal["plain", "full", "rainbow"], /, env_id: str, warm_up: int, steps: int, device: str = "cpu"
) -> None:
    """`full` is prioritized, 3-step, dueling and double. Four environments, and an update for each step of them."""
    torch.manual_seed(1)
    games = [Game(env_id) for _ in range(4)]
    actions = len(games[0].env.get_wrapper_attr("get_action_meanings")())
    buffer = pfrl.replay_buffers.PrioritizedReplayBuffer(100_000, alpha=0.5, num_steps=3)
    if kind == "rainbow":
        algorithm = pfrl.agents.CategoricalDoubleDQN
        network = pfrl.q_functions.DistributionalDuelingDQN(actions, 51, -10, 10)
        pfrl.nn.to_factorized_noisy(network, sigma_scale=0.5)
    elif kind == "full":
        algorithm, network = pfrl.agents.DoubleDQN, pfrl.q_functions.DuelingDQN(actions)
    else:
        layers = pfrl.nn.LargeAtariCNN(), torch.nn.Linear(512, actions), pfrl.q_functions.DiscreteActionValueHead()
        algorithm, network = pfrl.agents.DQN, torch.nn.Sequential(*layers)
        buffer = pfrl.replay_buffers.ReplayBuffer(100_000)
    agent = algorithm(
        network,
        torch.optim.Adam(network.parameters(), 6.25e-5, eps=1.5e-4),
        buffer,
        gamma=0.99,
        explorer=pfrl.explorers.ConstantEpsilonGreedy(0.01, lambda: np.random.randint(actions)),
        gpu=None if device == "cpu" else torch.device(device).index or 0,
        replay_start_size=warm_up - 100,
        update_interval=4,
        target_update_interval=8000,
        phi=lambda frames: np.asarray(frames, np.float32) / 255,
    )

    def turn() -> None:
        chosen = agent.batch_act([game.obs for game in games])
        agent.batch_observe(*zip(*map(Game.step, games, chosen, strict=True), strict=True))

    print_speed(turn, 4, warm_up, steps)


if __name__ == "__main__":
    tyro.cli(main)
