"""What a copy of a script may hold: any state, flags, metrics and layers."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    A2C,
    A3C,
    PPO,
    Q_LEARNING,
    checkpoints,
    column,
    command,
    each,
    edited,
    load,
    main,
    read,
    rows,
    run,
    small,
)

START = "        run.start(network, optimizer=optimizer, scaler=scaler)"
ADVANCE = "                run.advance(args.num_envs, timestep.episodes)\n"
IMPORTS = ("import math\n", "import collections, enum, math\nimport numpy as np\n")


def with_state(value, step="pass"):
    """A2C, which saves `value` as `own`, runs `step` at every step, and leaves `own` in the module."""
    start = f"        global own; own = {value}\n{START[:-1]}, own=own)"
    return edited(A2C, IMPORTS, (START, start), (ADVANCE, f"{ADVANCE}                {step}\n"))


@pytest.mark.parametrize(
    ("value", "step", "count"),
    [
        ("gym.wrappers.utils.RunningMeanStd()", "own.update(np.ones(1))", lambda own: round(own.count)),
        ("np.zeros((2, 3), np.uint16)", "own += 1", lambda own: own[1, 2]),
        ("collections.deque(maxlen=999)", "own.append(np.float32(1))", sum),
        ("collections.Counter()", "own[(1, 2)] += 1", lambda own: own[1, 2]),
        ("{'rate': np.float64(0)}", "own['rate'] += 1", lambda own: own["rate"]),
    ],
    ids=["RunningMeanStd", "array", "deque", "Counter", "float64"],
)
def test_numpy_state_resumes(value, step, count):
    """E1."""
    script = with_state(value, step)
    assert main(script, small(A2C, "--stop-at 200")) == main(script, small(A2C)) == 0
    assert count(script.own) == 600 / 4


def test_a_numpy_learning_rate_resumes():
    """E1."""
    script = edited(A2C, IMPORTS, ("learning_rate(args, run.step)", "np.float64(1e-3)"))
    assert main(script, small(A2C, "--stop-at 200")) == main(script, small(A2C)) == 0
    assert set(column("run", "episode/resume")) == {0, 200}


@pytest.mark.parametrize("value", ["{'f': len}", "np.array([None])", "3"])
def test_state_that_cannot_resume_is_refused_by_name_at_the_start(capsys, value):
    """E1."""
    assert main(with_state(value), small(A2C)) == 2
    assert " own" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("field", "words", "value"),
    [
        ("tuple[int, ...] = (1, 2)", "", (1, 2)),
        ("tuple[int, ...] = (1, 2)", "--own 4 8 12", (4, 8, 12)),
        ("tuple[int, ...] = (1, 2)", "'--own=[4, 8]'", (4, 8)),
        ("tuple[float, float] = (0, 1)", "--own -1.5 2", (-1.5, 2)),
        ("list[str] = dataclasses.field(default_factory=list)", "--own a b", ["a", "b"]),
        ("dict[str, int] = dataclasses.field(default_factory=dict)", "--own a 1", {"a": 1}),
        ("Path | None = None", "--own some/file", Path("some/file")),
        ("Colour = Colour.RED", "--own BLUE", "BLUE"),
    ],
)
def test_a_flag_of_any_type_is_parsed_and_resumes(field, words, value):
    """E2."""
    script = edited(
        A2C,
        ("import math\n", "import dataclasses, enum, math\nColour = enum.Enum('Colour', 'RED BLUE')\n"),
        ("    # Loss\n", f"    own: {field}\n"),
        (START, f"        global own; own = args.own\n{START}"),
    )
    for given in small(A2C, f"{words} --stop-at 200"), small(A2C, f"{words} --stop-at 400"), ["--run-dir", "run"]:
        script.own = None
        assert main(script, [*given, "--eval-episodes", "0"]) == 0
        assert script.own == (script.Colour[value] if "Colour" in field else value)


def test_a_metric_is_a_scalar_a_histogram_or_a_gap():
    """E3."""
    own = "{'scalar': np.float32(1.5), 'vector': torch.arange(5), 'gap': math.nan}"
    script = edited(A2C, IMPORTS, ('{**metrics, "charts/learning_rate": lr}', f"metrics | {own}"))
    assert main(script, small(A2C)) == 0
    (row,) = rows("run", "scalar")
    assert row["scalar"] == 1.5 and "gap" not in row
    assert (sum(row["vector"]["counts"]), row["vector"]["edges"][0], row["vector"]["edges"][-1]) == (5, 0, 4)


@pytest.mark.parametrize("actions", ["+ 6", "- 6", "[:1]", ".float()"])
def test_a_bad_action_is_an_error_and_no_hang(capsys, actions):
    """E5."""
    script = edited(A2C, ("envs.step(actions)", f"envs.step(actions{actions})"))
    assert main(script, small(A2C, "--env-id PongNoFrameskip-v4 --num-envs 2")) == 1
    assert "2 actions from 0 to 5" in capsys.readouterr().err


@each()
def test_batch_norm_and_layers_without_a_bias_work(monkeypatch, script):
    """E6."""
    monkeypatch.syspath_prepend(Path.cwd())
    layers = "nn.Conv2d(channels, filters, kernel, stride, bias=False), nn.BatchNorm2d(filters),"
    copy = edited(script, ("nn.Conv2d(channels, filters, kernel, stride),", layers))
    flags = "--env-id user_tasks:Board-v0 --eval-episodes 1" + " --orthogonal-init" * (script not in (A2C, PPO))
    assert main(copy, small(script, flags)) == 0
    saved = load(checkpoints("run")[-1])
    for part in ["network", "target"][: 1 + (script in Q_LEARNING)]:
        (variance,) = (value for name, value in saved[part].items() if name.endswith("running_var"))
        assert not torch.isclose(variance, torch.ones(())).any()


@each()
def test_help_begins_with_the_scripts_own_groups_and_has_the_presets_values(capsys, script):
    """E9."""
    assert main(script, ["--preset", "fast", "--help"]) == 0
    text = " ".join(re.sub(r"[│╭╮╰╯─]", " ", capsys.readouterr().out).split())
    assert re.search(r"--gamma FLOAT the discount factor \(default: 0.98\)", text)
    order = [text.index(words) for words in ("network options", "--gamma FLOAT", "experiment options", "--seed INT")]
    assert order == sorted(order)


def test_the_first_screen_names_the_preset_and_what_differs(capsys):
    assert main(A2C, shlex.split("--env-id CartPole-v1 --preset fast --gamma 0.9 --stop-at 80 --run-dir run")) == 0
    assert "Preset fast, with --gamma 0.9" in capsys.readouterr().out
    assert np.isclose(read("run", "config.json")["gae_lambda"], 0.9)


@pytest.mark.thorough
def test_a_script_runs_under_the_profiler_and_leaves_in_silence():
    """With a worker, and with emulators in Python."""
    flags = """--env-id ALE/Pong-v5 --env-kwargs '{"mode": 1}' --num-envs 1 --total-timesteps 20"""
    done = run([sys.executable, "-m", "cProfile", "-o", "profile", *command(A3C, flags)[1:]])
    assert (done.returncode, done.stderr) == (0, "")
    assert read("run")["script"] == "a3c_async" and Path("profile").stat().st_size
    assert Path("run/source/a3c_async.py").read_text() == Path(A3C.__file__).read_text()
