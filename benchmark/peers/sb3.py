"""Stable-Baselines3, with the settings of its RL Zoo for Atari."""

import importlib
import time
from typing import Any, Literal

import ale_py
import gymnasium
import tyro
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack
from torch import Tensor, nn

ZOO_DQN: dict[str, Any] = {
    "buffer_size": 100_000,
    "learning_rate": 1e-4,
    "batch_size": 32,
    "learning_starts": 100_000,
    "train_freq": 4,
    "target_update_interval": 1000,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
}
ZOO_PPO: dict[str, Any] = {
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "ent_coef": 0.01,
}

gymnasium.register_envs(ale_py)


class Board(BaseFeaturesExtractor):
    """The convolution of MinAtar's paper, which the library does not have."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 16 * 8 * 8)
        self.layers = nn.Sequential(nn.Conv2d(space.shape[2], 16, 3), nn.ReLU(), nn.Flatten())

    def forward(self, boards: Tensor) -> Tensor:
        return self.layers(boards.permute(0, 3, 1, 2))


def make_envs(env_id: str, count: int, **options: Any) -> tuple[str, VecEnv]:
    """The name of the policy that suits the task, and its environments."""
    if "NoFrameskip" in env_id:
        return "CnnPolicy", VecFrameStack(make_atari_env(f"ale_py:{env_id}", count, seed=1, **options), 4)
    if env_id.startswith("MinAtar/"):
        importlib.import_module("minatar.gym").register_envs()
    return "MlpPolicy", make_vec_env(env_id, count, seed=1, **options)


def main(
    algorithm: Literal["dqn", "a2c", "ppo"],
    /,
    env_id: str,
    num_envs: int,
    warm_up: int,
    steps: int,
    subprocesses: bool = False,
    eval_episodes: int = 0,
    max_episode_steps: int = 27_000,
    device: str = "cpu",
) -> None:
    """Train for `warm_up` steps, then print the speed of `steps` more. Then evaluate, in ten environments."""
    policy, envs = make_envs(env_id, num_envs, vec_env_cls=SubprocVecEnv if subprocesses else DummyVecEnv)
    model: A2C | DQN | PPO
    if algorithm == "dqn":
        # It learns at once, with epsilon at its final value. train_freq counts steps of the vector.
        at_once = {"learning_starts": warm_up - 100, "exploration_initial_eps": 0.01, "train_freq": 4 // num_envs}
        settings: dict[str, Any] = {**ZOO_DQN, **at_once}
        if env_id.startswith("MinAtar/"):
            settings["policy_kwargs"] = {"features_extractor_class": Board, "net_arch": [128]}
        model = DQN(policy, envs, seed=1, device=device, **settings)
    elif algorithm == "ppo":
        model = PPO(policy, envs, seed=1, device=device, **ZOO_PPO)
    else:
        rmsprop = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
        model = A2C(policy, envs, n_steps=5, ent_coef=0.01, vf_coef=0.25, policy_kwargs=rmsprop, seed=1, device=device)

    model.learn(warm_up)
    before, started = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    print((model.num_timesteps - before) / (time.perf_counter() - started))
    envs.close()
    if eval_episodes:
        limit = {"max_num_frames_per_episode": 4 * max_episode_steps}
        _, envs = make_envs(env_id, 10, env_kwargs=limit, wrapper_kwargs={"terminal_on_life_loss": False})
        evaluate_policy(model, envs, eval_episodes, deterministic=False)


if __name__ == "__main__":
    tyro.cli(main)
