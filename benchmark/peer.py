"""Stable-Baselines3's steps a second, with the settings of its RL Zoo for Atari. `benchmark.speed` runs this."""

import time
from typing import Any, Literal

import ale_py
import gymnasium
import tyro
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack

gymnasium.register_envs(ale_py)


def main(
    algorithm: Literal["dqn", "a2c"],
    /,
    env_id: str,
    num_envs: int,
    warm_up: int,
    steps: int,
    subprocesses: bool = False,
    device: str = "cpu",
) -> None:
    """Train for `warm_up` steps, then print the speed of `steps` more."""
    vector: type[DummyVecEnv | SubprocVecEnv] = SubprocVecEnv if subprocesses else DummyVecEnv
    envs: VecEnv
    options: dict[str, Any] = {"seed": 1, "device": device}
    if "NoFrameskip" in env_id:
        envs = VecFrameStack(make_atari_env(f"ale_py:{env_id}", num_envs, seed=1, vec_env_cls=vector), 4)
        options["policy"] = "CnnPolicy"
    else:
        envs = make_vec_env(env_id, num_envs, seed=1, vec_env_cls=vector)
        options["policy"] = "MlpPolicy"

    model: A2C | DQN
    if algorithm == "dqn":
        model = DQN(
            env=envs,
            buffer_size=100_000,
            learning_rate=1e-4,
            batch_size=32,
            learning_starts=warm_up - 100,
            train_freq=4 // num_envs,  # it counts steps of the vector
            target_update_interval=1000,
            exploration_initial_eps=0.01,
            exploration_final_eps=0.01,
            **options,
        )
    else:
        rmsprop = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
        model = A2C(env=envs, n_steps=5, ent_coef=0.01, vf_coef=0.25, policy_kwargs=rmsprop, **options)

    model.learn(warm_up)
    before, started = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    print((model.num_timesteps - before) / (time.perf_counter() - started))
    envs.close()


if __name__ == "__main__":
    tyro.cli(main)
