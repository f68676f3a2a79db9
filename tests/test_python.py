"""`train` and `load`, as docs/python.md uses them."""

import copy
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import (
    A2C,
    REPLAYING,
    ROOT,
    each,
    make_envs,
    read,
    run,
    train,
    wait_for_step,
)

from common import UsageError
from common.errors import RunError

QUICK = {"env_id": "CartPole-v1", "total_timesteps": 400, "eval_episodes": 2, "cuda": False, "run_dir": "run"}


@each()
def test_train_applies_the_preset_and_returns_the_result_from_a_thread(script):
    """E7."""
    args = script.Args(preset="fast", **QUICK)
    before = copy.deepcopy(vars(args))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(script.train, args).result()
    assert result == read("run") and len(result["eval_returns"]) == 2
    assert vars(args) == before
    assert read("run", "config.json")["gamma"] == 0.98
    written = Path("run/result.json").stat().st_mtime_ns
    assert script.train(args) == result
    assert Path("run/result.json").stat().st_mtime_ns == written


def test_a_preset_that_is_assigned_later_applies_too():
    args = A2C.Args(**QUICK, gae_lambda=0.5)
    args.preset = "fast"
    A2C.train(args)
    assert [read("run", "config.json")[name] for name in ("gamma", "gae_lambda")] == [0.98, 0.5]


def test_a_default_that_is_assigned_counts_as_given():
    """It has to beat the task's own choice, and the value of a run that is resumed."""
    args = A2C.Args(**QUICK | {"env_id": "user_tasks:Board-v0"})
    args.network = "nature"
    A2C.train(args)
    assert read("run", "config.json")["network"] == "nature"


def test_a_misspelt_field_is_refused():
    args = A2C.Args(**QUICK)
    with pytest.raises(UsageError, match="learning-rate"):
        args.learning_rte = 0.1
        A2C.train(args)


@pytest.mark.parametrize(
    ("values", "error"),
    [({"gamma": 2}, UsageError), ({"gamma": "high"}, UsageError), ({"learning_rate": 1e30}, RunError)],
)
def test_train_raises_in_place_of_exiting(values, error):
    """E7."""
    with pytest.raises(error):
        A2C.train(A2C.Args(**QUICK, **values))


def test_an_interrupt_saves_and_the_same_call_goes_on():
    def interrupt():
        wait_for_step("run", 1)
        os.kill(os.getpid(), signal.SIGINT)

    args = A2C.Args(**QUICK | {"total_timesteps": 10**9})
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        A2C.train(args)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert A2C.load("run")(torch.zeros(3, 4))[0].shape == (3, 2)
    (saved,) = (int(path.stem[5:]) for path in Path("run/checkpoints").iterdir())
    args.stop_at = saved + 80
    assert A2C.train(args)["global_step"] == saved + 80


def test_importing_a_script_changes_nothing_in_torch():
    state = "torch.get_num_threads(), torch.get_rng_state().tolist(), torch.backends.cudnn.deterministic"
    state += ", signal.getsignal(2)"
    code = f"import signal, torch; before = {state}; import dqn_per_nstep, a3c_async; assert before == ({state})"
    assert run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@each()
def test_a_loaded_network_takes_gymnasiums_observations_and_has_a_derivative(script):
    """E8."""
    flags = "--env-id PongNoFrameskip-v4 --preset fast --num-envs 2 --total-timesteps 20"
    network = script.load(train(script, flags))
    envs = make_envs(flags)
    envs.reset()
    own = [envs.step(torch.tensor([2])).obs for _ in range(20)][-1]
    frames = own.image.squeeze(-1)
    floats = frames.float().requires_grad_()
    outputs = [
        network(given) if script in REPLAYING else network(given)[0] for given in (own, frames, frames.numpy(), floats)
    ]
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    outputs[-1].max().backward()
    assert floats.grad.shape == (1, 4, 84, 84) and floats.grad.abs().sum(dim=(2, 3)).all()


def test_the_code_in_the_docs_runs():
    """E8. Shortened: the agent has not learnt, and loses at Pong."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL))
    code = code.replace('run_dir="runs/pong"', 'run_dir="runs/pong", stop_at=32, eval_episodes=1')
    exec(code.replace("n_trials=20", "n_trials=2").replace("0_00", "00"), found := {})
    assert -21 <= found["score"] < -15
    assert found["saliency"].shape == (84, 84) and found["saliency"].any()
    assert [len(trial.intermediate_values) for trial in found["study"].trials] == [4, 4]
