"""Tianshou's DQN, with its own Atari wrappers, network and collector."""

from typing import Any, Literal

import gymnasium
import torch
import tyro
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.rainbow import RainbowDQN
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.env.atari.atari_network import DQNet, RainbowNet
from tianshou.env.atari.atari_wrapper import frame_stack_buffer_options, wrap_deepmind
from tianshou.utils.torch_utils import policy_within_training_step
from torch import Tensor, nn

from benchmark.peers import print_speed


class Dueling(nn.Module):
    """Tianshou's convolutions under two streams. Its own dueling network for Atari is distributional."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.trunk = DQNet(4, 84, 84, actions, features_only=True)
        self.value, self.advantages = (
            nn.Sequential(nn.Linear(3136, 512), nn.ReLU(inplace=True), nn.Linear(512, size)) for size in (1, actions)
        )

    def forward(self, obs: Any, state: None = None, info: Any = None) -> tuple[Tensor, None]:
        features, _ = self.trunk(obs)
        advantages = self.advantages(features)
        return self.value(features) + advantages - advantages.mean(dim=1, keepdim=True), state


def main(
    kind: Literal["plain", "full", "rainbow"], /, env_id: str, warm_up: int, steps: int, device: str = "cpu"
) -> None:
    """`full` is prioritized, 3-step, dueling and double. Four environments, and an update for each step of them."""
    torch.manual_seed(1)
    envs = DummyVectorEnv([lambda: wrap_deepmind(gymnasium.make(f"ale_py:{env_id}"))] * 4)
    space, full = envs.action_space[0], kind != "plain"
    options = {"optim": AdamOptimizerFactory(lr=6.25e-5), "n_step_return_horizon": 3 if full else 1}
    if kind == "rainbow":
        model = RainbowNet(c=4, h=84, w=84, action_shape=[int(space.n)])
        policy = C51Policy(model=model.to(device), action_space=space)
        dqn = RainbowDQN(policy=policy, target_update_freq=2000, **options).to(device)
    else:
        model = Dueling(int(space.n)) if full else DQNet(4, 84, 84, int(space.n))
        policy = DiscreteQLearningPolicy(model=model.to(device), action_space=space, eps_training=0.01)
        dqn = DQN(policy=policy, target_update_freq=2000, is_double=full, huber_loss_delta=1.0, **options)
    storage = {"total_size": 100_000, "buffer_num": 4, **frame_stack_buffer_options(4)}
    buffer = PrioritizedVectorReplayBuffer(alpha=0.5, beta=0.4, **storage) if full else VectorReplayBuffer(**storage)
    collector = Collector(dqn, envs, buffer, exploration_noise=True)
    collector.reset()

    def turn() -> None:
        collector.collect(n_step=4)
        if len(buffer) > warm_up - 100:
            dqn.update(buffer, 32)

    with policy_within_training_step(policy):
        print_speed(turn, 4, warm_up, steps)


if __name__ == "__main__":
    tyro.cli(main)
