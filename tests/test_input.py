"""Flags as people and sweep agents type them, and input that is refused before anything is written."""

import json
import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    A2C,
    A3C,
    ADQN,
    DQN,
    command,
    each,
    main,
    read,
    run,
    small,
    started,
    train,
    wait_for_step,
)
from hypothesis import given
from hypothesis import strategies as st

from common import Run, command_line, device, flags, machine
from common.errors import UsageError

PONG = "--env-id PongNoFrameskip-v4"
LIAR = "--env-id probes:Misdescribed-v0 --env-kwargs"
BAD = [
    (DQN, "--env-id Breakout-v4", "BreakoutNoFrameskip-v4, or ALE/Breakout-v5"),  # R13, and the next three
    (DQN, "--env-id breakout", "BreakoutNoFrameskip-v4 or ALE/Breakout-v5"),
    (DQN, "--env-id BrekoutNoFrameskip-v4", "did you mean BreakoutNoFrameskip-v4"),
    (DQN, "--env-id Pendulum-v1", "continuous actions"),
    (DQN, "--env-id Qqqqqq-v0", "not a known environment"),
    (DQN, "--env-id nowhere:Thing-v0", "No module named 'nowhere'"),
    (DQN, "--env-id probes:Chian-v0", "Chain-v0"),
    (DQN, "--buffer-size -5", "--buffer-size must be"),
    (DQN, "--buffer-size=1.5", "--buffer-size must be a whole number"),  # R12
    (DQN, "--buffer-size 100 --batch-size 128", "--buffer-size 100 cannot hold a batch"),
    (DQN, f"{PONG} --buffer-size 2e9 --total-timesteps 1e9", "would fit"),  # R6
    (DQN, "--num-envs 1e6", "--num-envs must be from 1 to 4096"),
    (DQN, "--gamma 1.01", "--gamma must be from 0 to 1"),
    (DQN, "--gamma nan", "--gamma must be"),
    (DQN, "--gamma high", "--gamma"),
    (DQN, "--gamma", "--gamma needs a value"),
    (DQN, "--gama 0.9", "did you mean --gamma"),
    (DQN, "--preset quick", "--preset"),
    (DQN, "--dueling maybe", "--dueling takes"),
    (DQN, "--keep-positive 1", "--keep-positive must be"),
    (DQN, "--max-grad-norm 0", "inf for no limit"),
    (DQN, "--run-dir /proc/run", "cannot be written"),
    (DQN, "--run-dir /dev/null/run", "cannot be written"),
    (DQN, "--stop-at 601", "past --total-timesteps"),
    (DQN, "--device tpu", "--device tpu cannot be used"),
    (DQN, "--device cuda:0", "contradicts --no-cuda"),
    (DQN, "--load-model absent.pt", "--load-model absent.pt"),
    (DQN, "--eval-only --eval-episodes 1", "no config.json"),
    (DQN, "--capture-video", "--eval-episodes"),
    (DQN, "--render --eval-episodes 1", "needs a display"),
    (DQN, "--env-id probes:Chain-v0 --capture-video --eval-episodes 1", "--capture-video"),
    (DQN, "--frame-size 84", "--frame-size needs images"),
    (DQN, "--terminal-on-life-loss", "is for Atari"),
    (DQN, "--reward-scale 0", "--reward-scale"),
    (DQN, "--negative-reward-penalty 1", "--negative-reward-penalty has no effect without --negative-reward-limit"),
    (DQN, "--env-kwargs {size:8", "not valid JSON"),
    (DQN, "--env-kwargs [1]", "JSON object"),
    (DQN, """--env-kwargs '{"size": 8}'""", "unexpected keyword argument 'size'"),
    (DQN, f"""{PONG} --env-kwargs '{{"level": 1}}'""", "not 'level'"),
    (DQN, f"""{PONG} --env-kwargs '{{"repeat_action_probability": 2}}'""", "repeat_action_probability"),
    (DQN, f"{PONG} --max-episode-steps 27001", "at most 27000"),
    (DQN, f"{PONG} --action-table [[1]]", "--action-table"),
    (DQN, "--env-id Pendulum-v1 --action-table [[1],[3]]", "row 2"),
    (DQN, "--env-id Pendulum-v1 --action-table [[1,1]]", "row 1"),
    (DQN, "--env-id probes:Buttons-v0 --action-table [[0.5,1]]", "row 1"),
    (DQN, """--env-id probes:Any-v0 --env-kwargs '{"space": "text"}'""", "Text"),
    (DQN, """--env-id probes:Any-v0 --env-kwargs '{"space": "vast"}'""", "one-hot"),
    (DQN, """--env-id probes:Any-v0 --env-kwargs '{"space": "board"}' --grayscale""", "--grayscale"),
    (DQN, f"""{LIAR} '{{"says": "grey", "gives": [[48, 37], 0.5]}}'""", "float64 of shape (48, 37), from 0.5"),
    (DQN, f"""{LIAR} '{{"says": "grey", "gives": [[37, 48], 1]}}'""", "of shape (37, 48)"),
    (DQN, f"""{LIAR} '{{"says": "table", "gives": [[4], 1]}}'""", "of shape (4,)"),
    (DQN, f"""{LIAR} '{{"says": "discrete", "gives": [[], 3]}}'""", "Discrete(5, start=-2)"),
    (DQN, "--anneal-fraction 0.3", "--anneal-fraction has no effect without --anneal-lr"),
    (A2C, "--anneal-fraction 0.3", "without --anneal-lr"),
    (A3C, "--anneal-fraction 0.3 --no-anneal-lr", "without --anneal-lr"),
    (ADQN, "--anneal-fraction 0.3 --no-anneal-lr --preset fast", "without --anneal-lr"),
    (A2C, "--num-steps 0", "--num-steps must be 1 or more"),
    (A2C, "--gae-lambda 1.5", "--gae-lambda must be from 0 to 1"),
    (A3C, "--gae-lambda 1.5", "--gae-lambda must be from 0 to 1"),
    (A3C, "--num-workers 5", "more than --num-envs 4"),
    (A3C, "--cuda", "CPU algorithm"),
    (A3C, "--cudagraphs", "drop --cudagraphs"),
    (DQN, "--cudagraphs", "needs a CUDA device"),
    (ADQN, "--num-workers 5", "more than --num-envs 4"),
    (ADQN, "--num-steps 0", "--num-steps must be 1 or more"),
    (ADQN, "--cuda --device cuda:1", "CPU algorithm"),
]


@pytest.mark.parametrize(("script", "extra", "cause"), BAD, ids=[extra for _, extra, _ in BAD])
def test_bad_input_is_refused_in_one_line(capsys, script, extra, cause):
    assert main(script, small(script, extra)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not os.listdir()


def test_a_refusal_is_all_that_a_real_process_prints():
    done = run(command(DQN, f"{PONG} --buffer-size 10"))
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize(("name", "content"), [("model.pt", "mine"), ("config.json", "{}"), ("config.json", "{")])
def test_a_folder_with_someone_elses_files_is_left_alone(name, content):
    Path("run").mkdir()
    Path("run", name).write_text(content)
    assert main(DQN, small(DQN)) == 2
    assert [(path.name, path.read_text()) for path in Path("run").iterdir()] == [(name, content)]


def test_a_deterministic_id_runs_as_it_promises(capsys):
    """R13."""
    config = read(train(DQN, "--env-id BreakoutDeterministic-v4 --total-timesteps 8"), "config.json")
    assert (config["env_id"], config["frame_skip"]) == ("BreakoutNoFrameskip-v4", 4)
    output = capsys.readouterr().out
    assert "running BreakoutNoFrameskip-v4 with frame skip 4" in output
    assert "learns nothing" in output


def test_flags_as_a_sweep_agent_writes_them():
    """R12."""
    words = "--learning_rate=1e-4 --total_timesteps=1e6 --buffer_size=100000.0 --dueling=False --track=True"
    expected = DQN.Args(learning_rate=1e-4, total_timesteps=10**6, buffer_size=10**5, dueling=False, track=True)
    assert command_line.parse(DQN.Args, words.split()) == expected


@given(st.integers(1, 2**53), st.floats(-1e9, 1e9), st.booleans(), st.sampled_from("-_"), st.sampled_from(" ="))
def test_every_spelling_gives_the_same_value(size, number, switch, dash, equals):
    line = f"--n{dash}step{equals}{float(size)} --reward{dash}scale{equals}{number} --double{dash}q{equals}{switch}"
    args = command_line.parse(DQN.Args, [*line.split(), f"--preset={'fast' if switch else 'paper'}"])
    assert (args.n_step, args.reward_scale, args.double_q) == (size, number, switch)


@each()
def test_a_flag_that_is_given_beats_the_preset(script):
    config = read(
        train(script, "--preset fast --total-timesteps 20 --no-layer-norm --max-grad-norm inf"), "config.json"
    )
    assert (config["gamma"], config["layer_norm"], config["total_timesteps"]) == (
        script.PRESETS["fast"]["gamma"],
        False,
        20,
    )
    assert flags.from_json(script.Args, config)["max_grad_norm"] == math.inf == float(config["max_grad_norm"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_file_gives_what_its_text_does(encoding):
    Path("table.json").write_text("[\r\n [-2],\r\n [0.5]\r\n]\r\n", encoding)
    config = read(train(A2C, "--env-id Pendulum-v1 --action-table table.json --total-timesteps 20"), "config.json")
    assert json.loads(config["action_table"]) == [[-2], [0.5]]


def test_keyword_arguments_as_python_spells_them():
    assert flags.read_literal("env_kwargs", "{'is_slippery': False}") == {"is_slippery": False}


@pytest.fixture
def container(tmp_path_factory, monkeypatch):
    """Lays out control groups as the kernel does."""
    root = tmp_path_factory.mktemp("cgroup")
    monkeypatch.setattr(machine, "CGROUP_ROOT", root)
    monkeypatch.setattr(machine, "CGROUP_LIST", root / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")

    def write(files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)

    return write


CGROUPS = {
    "version 2": {
        "self": "0::/job/step\n",
        "job/step/cpu.max": "max 100000\n",
        "job/step/memory.max": "max\n",
        "job/cpu.max": "350000 100000\n",
        "job/memory.max": "2000000000\n",
        "job/memory.stat": "anon 500000000\nfile 1400000000\n",
    },
    "version 1 in a container": {
        "self": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n0::/\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": "2000000000\n",
        "memory/memory.stat": "cache 1400000000\ntotal_rss 500000000\n",
    },
}


@pytest.mark.parametrize("kind", CGROUPS)
def test_a_containers_limits_are_kept(container, capsys, kind):
    """R6 and R10."""
    container(CGROUPS[kind])
    assert machine.usable_cores() == 3
    assert main(DQN, small(DQN, f"{PONG} --buffer-size 1e6 --total-timesteps 1e7")) == 2
    assert "--buffer-size 1000000 needs 7.1 GB and 1.0 GB is free; 140000 would fit" in capsys.readouterr().err
    with Run(DQN.Args(env_id="PongNoFrameskip-v4"), DQN.make_env):
        assert torch.get_num_threads() == 3
    train(DQN, f"{PONG} --buffer-size 140000 --total-timesteps 1e7 --stop-at 4")
    with pytest.raises(UsageError):
        device.place_buffer(150_000, 7100, torch.device("cpu"), "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
@each(DQN, A2C, A3C)
def test_a_job_with_one_core_computes_on_one_thread(monkeypatch, script):
    """R10: beside the main thread, only the one that steps the emulators does any work."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with started(one_core + command(script, f"{PONG} --total-timesteps 1e6 --log-frequency 100")) as process:
        wait_for_step("run", 400)
        for member in (process, *process.children()):
            assert sum(thread.user_time > 0.02 for thread in member.threads()) <= 2


@each()
def test_help_lists_every_flag(capsys, script):
    assert main(script, ["--help"]) == 0
    listed = set(re.findall(r"--[a-z0-9-]+", capsys.readouterr().out))
    assert listed >= {flags.flag(name) for name in flags.hints(script.Args)} | {"--no-cuda", "--no-clip-rewards"}
