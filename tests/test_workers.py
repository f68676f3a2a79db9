"""The asynchronous scripts, with real worker processes."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    A3C,
    ADQN,
    alive,
    checkpoints,
    column,
    command,
    each,
    load,
    network_class,
    read,
    run,
    same,
    small,
    started,
    task_for,
    train,
    wait_for_step,
    wait_until,
)

from common import Run, command_line
from common.envs.vector import TRAINING, Envs, seeds
from common.workers import Workers

TWO = "--num-workers 2 --total-timesteps 1e7 --log-frequency 100"


def push_own_bias(args, worker, shared, optimizer):
    """One update whose gradient is 0 but for the bias that has this worker's number."""
    local = type(shared)(1, 2)
    local.weight.grad, local.bias.grad = torch.zeros(2, 1), torch.eye(2)[worker.index] * (2 + worker.index)
    while worker.running():
        while worker.step < worker.index:  # in turn, so that the result is exact
            time.sleep(0.01)
        optimizer.step(shared, local, 0.1)
        worker.advance(1, [])
        while worker.step < 2:
            time.sleep(0.01)


@each(ADQN, A3C)
def test_both_workers_reach_the_shared_weights_and_statistics(script):
    args = command_line.parse(
        script.Args, small(script, "--total-timesteps 2 --optimizer-decay 0.75 --optimizer-eps 0.1")
    )
    with Run(args, script.make_env) as training:
        shared, workers = torch.nn.Linear(1, 2), Workers(training, 2)
        torch.nn.init.zeros_(shared.bias)
        optimizer = script.SharedRMSProp(args, shared)
        workers.share(shared, optimizer)
        training.start(shared)
        workers.train(push_own_bias, shared, optimizer)
    assert optimizer.squares[1].tolist() == [0.75 * 0.25 * 4, 0.25 * 9]
    assert shared.bias.tolist() == pytest.approx([-0.1 * 2 / 1.1**0.5, -0.1 * 3 / 2.35**0.5])


@each(ADQN, A3C)
@pytest.mark.thorough
def test_uneven_workers_cover_every_environment_and_step(script):
    folder = train(script, "--env-id probes:Lottery-v0 --num-workers 2 --num-envs 5 --total-timesteps 8000")
    lengths = {np.random.default_rng(seed).integers(1, 60) for seed in seeds(5, 1, TRAINING, 0)}
    assert set(column(folder, "charts/episodic_length")) == lengths
    step = read(folder)["global_step"]
    assert 8000 <= step < 8000 + 25
    assert 0 <= step - sum(column(folder, "charts/episodic_length")) < sum(lengths) + 60


def test_the_target_follows_the_global_step():
    folder = train(ADQN, "--total-timesteps 300 --checkpoint-frequency 60 --target-network-frequency 120")
    states = [load(path) for path in checkpoints(folder)]
    assert [state["target"].pop("period") for state in states] == [0, 1, 1, 2, 2]
    for copied, later in (states[1:3], states[3:5]):
        assert same(list(copied["target"].values()), list(copied["network"].values()))
        assert same(later["target"], copied["target"])
        assert not same(later["network"], copied["network"])


def test_the_decay_of_epsilon_can_start_late():
    folder = train(
        ADQN,
        "--env-id probes:Doubling-v0 --exploration-starts 300 --end-e 0.1 --log-frequency 20",
    )
    epsilons = column(folder, "charts/epsilon")
    assert epsilons[:13] == [1] * 13
    assert epsilons[-1] == pytest.approx(0.1)


class OneRollout:
    """Stands where a worker's link to its parent does, so that the real `worker_loop` runs here for one update."""

    step, env_ids = 0, range(2)

    def __init__(self, task):
        self.envs, self.metrics = Envs(task, seeds(2, 0)), {}

    def running(self):
        return not self.metrics

    def advance(self, steps, episodes):
        pass


def replayed(network, steps):
    """A naive pass over one episode of Doubling-v0 from a blank memory: the last layer's input at each step."""
    hidden, state = [], None
    for t in range(steps):
        features = network.core.trunk(torch.full((1, 1), float(t)))
        state = network.core.lstm(features, state)
        hidden.append(state[0][0])
    return torch.stack(hidden)


@each(ADQN, A3C)
def test_an_lstm_starts_afresh_inside_a_rollout(monkeypatch, script):
    """M12. Six steps: an episode of four that is truncated, and two of the next."""
    task = task_for(
        script, """--env-id probes:Doubling-v0 --env-kwargs '{"truncate": true}' --lstm --num-steps 6 --num-envs 2"""
    )
    network, other = (network_class(script)(task.args, task) for _ in range(2))
    seen, name = [], "n_step_returns" if script is ADQN else "gae"
    real = getattr(script, name)
    monkeypatch.setattr(script, name, lambda *arguments: seen.append(arguments) or real(*arguments))
    hidden, order = replayed(network, 5), [0, 1, 2, 3, 0, 1]
    optimizer = script.SharedRMSProp(task.args, network)

    if script is A3C:
        values = network.critic(hidden)
        script.worker_loop(task.args, OneRollout(task), network, optimizer)
        ((rollout, learnt, bootstrap, *_),) = seen
        assert torch.allclose(learnt, values[order], atol=1e-6)
        assert torch.allclose(torch.stack([rollout.final_values[3], bootstrap]), values[[4, 2]], atol=1e-6)
    else:
        q, targets = network.actions(hidden)[order], other.actions(replayed(other, 5)).amax(1, keepdim=True)
        learnt, mse_loss = [], script.F.mse_loss
        monkeypatch.setattr(script.F, "mse_loss", lambda q, returns: learnt.append(q) or mse_loss(q, returns))
        script.worker_loop(task.args, OneRollout(task), network, script.Target(other), optimizer)
        ((rollout, _),) = seen
        assert torch.allclose(learnt[0], q.gather(1, rollout.actions), atol=1e-6)
        assert torch.allclose(rollout.next_values[[3, 5]], targets[[4, 2]], atol=1e-6)
    assert optimizer.squares[-5].any()  # the LSTM has had a gradient


@each(ADQN, A3C)
def test_evaluation_starts_each_episode_with_a_blank_memory(monkeypatch, script):
    task = task_for(script, "--env-id probes:Doubling-v0 --lstm")
    network, envs, outputs = network_class(script)(task.args, task), Envs(task, seeds(1, 0)), []
    network.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    (play, _), timestep = network.policy(), envs.reset()
    for _ in range(8):
        timestep = envs.step(play(timestep))
    assert same(outputs[:4], outputs[4:])


def shared_memory(processes):
    """The files in /dev/shm that these processes have mapped."""
    return {area.path for process in processes for area in process.memory_maps() if area.path.startswith("/dev/shm")}


@each(ADQN, A3C)
def test_an_error_in_a_worker_reaches_the_user_with_its_traceback(script):
    """R7."""
    fault = """--env-id probes:Faulty-v0 --env-kwargs '{"fault": "raise", "after": 1500}'"""
    with started(command(script, f"{TWO} {fault}")) as process:
        wait_for_step("run", 1)
        children = process.children()
        mapped = shared_memory([process, *children])
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "probes.py" in errors and errors.endswith("ZeroDivisionError: the reactor melted\n")
    wait_until(lambda: not alive(children), seconds=10)
    assert mapped and not any(map(os.path.exists, mapped))


def workers_of(process):
    return [child for child in process.children() if "spawn_main" in " ".join(child.cmdline())]


@each(ADQN, A3C)
def test_a_worker_that_is_killed_ends_the_run(script):
    """R7."""
    with started(command(script, TWO)) as process:
        wait_for_step("run", 100)
        workers = workers_of(process)
        workers[1].kill()
        _, errors = process.communicate(timeout=10)
    assert (process.returncode, errors) == (1, "error: worker 1 was killed by SIGKILL\n")
    assert load(checkpoints("run")[-1])["global_step"] >= 100
    assert not alive(workers)


@pytest.mark.parametrize(
    ("script", "moment"), [(ADQN, "training"), (A3C, "stuck"), (A3C, "starting")], ids=["training", "stuck", "starting"]
)
def test_no_worker_outlives_a_killed_parent(script, moment):
    """R8."""
    fault = """--env-id probes:Faulty-v0 --env-kwargs '{"fault": "hang"}'""" if moment == "stuck" else ""
    with started(command(script, f"{TWO} {fault}")) as process:
        if moment == "training":
            wait_for_step("run", 100)
        else:
            wait_until(Path("hanging").exists if moment == "stuck" else lambda: workers_of(process))
        children = process.children()
        process.kill()
        wait_until(lambda: not alive(children), seconds=10)
    assert children


def with_small_shm(megabytes, words):
    """In a mount namespace of its own, which nothing else sees."""
    prefix = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={megabytes}m none /dev/shm && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return run(prefix + words)


@each(ADQN, A3C)
@pytest.mark.thorough
def test_dockers_64_mb_of_shared_memory_are_enough(script):
    """R9."""
    done = with_small_shm(
        64, command(script, "--env-id BreakoutNoFrameskip-v4 --hidden-size 256 --lstm --num-workers 2")
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_too_little_shared_memory_is_refused():
    done = with_small_shm(2, command(A3C, "--env-id BreakoutNoFrameskip-v4 --hidden-size 256"))
    assert done.returncode == 2
    assert "/dev/shm" in done.stderr


def test_workers_find_an_environment_in_the_current_folder(monkeypatch):
    shutil.copy(Path(__file__).with_name("probes.py"), "mine.py")
    monkeypatch.delenv("PYTHONPATH")
    assert run(command(A3C, "--env-id mine:Chain-v0")).returncode == 0
