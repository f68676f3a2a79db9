"""Tasks that take longer to learn."""

from statistics import fmean

import pytest
from helpers import A2C, A3C, ADQN, DQN, PPO, RAINBOW, each, read, train
from test_values import learn


@each(ADQN, A3C)
@pytest.mark.parametrize("lstm", [True, False])
def test_only_an_lstm_solves_a_task_that_needs_memory(script, lstm):
    greedy = "--eval-greedy" if script is A3C else "--eval-epsilon 0"
    flags = f"--env-id probes:Recall-v0 --lstm={lstm} --eval-episodes 200 {greedy} --optimizer-eps 1e-6"
    score = fmean(read(learn(script, flags)[1])["eval_returns"])
    assert score == 1 if lstm else abs(score) < 0.25


REPLAY = "--buffer-size 40000 --learning-starts 1000 --target-network-frequency 500 --gamma 0.99 --learning-rate 3e-3"
CARTPOLE = {
    DQN: f"{REPLAY} --total-timesteps 40000 --n-step 5 --double-q --end-e 0.1",
    RAINBOW: f"{REPLAY} --total-timesteps 30000 --n-step 10",
    A2C: "--total-timesteps 60000",
    ADQN: "--total-timesteps 80000 --learning-rate 2e-3 --target-network-frequency 500",
    A3C: "--total-timesteps 60000 --learning-rate 1e-3",
    PPO: "--total-timesteps 40000 --num-steps 32 --update-epochs 4 --norm-rewards",
}


@each()
def test_cartpole_is_learnt(script):
    """Random play scores about 22."""
    flags = f"--preset fast --hidden-size 64 --num-envs 16 --eval-episodes 10 {CARTPOLE[script]}"
    assert fmean(read(train(script, flags))["eval_returns"]) > 195
