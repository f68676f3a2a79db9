"""Runs that earlier releases wrote still load, evaluate and resume, with the numbers that those releases gave."""

import importlib
import json
import re
import tarfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import A3C, ADQN, DQN, ROOT, checkpoints, load, main, read, rows

STORED = ROOT / "tests" / "stored"
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in STORED.glob("*.tar.xz"))
every_run = pytest.mark.parametrize("name", NAMES)


def unpack(name):
    """Put the stored run in `run`, and return what its own code recorded of it."""
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")
    config = read("run", "config.json")
    script = importlib.import_module(config["script"])
    return SimpleNamespace(script=script, config=config, result=read("run"), **load("record.pt"))


def assert_outputs(old, expected, folder="run", tolerance=1e-5):
    network = old.script.load(folder)
    with torch.no_grad():
        outputs = network(old.observations)
        if old.script in (ADQN, A3C):
            *outputs, state = outputs
            outputs += network(old.observations, state)[:-1] if old.config["lstm"] else []
    for output, right in zip([outputs] if old.script is DQN else outputs, expected, strict=True):
        torch.testing.assert_close(output, right, rtol=0, atol=tolerance * right.abs().max().item())


def test_the_stored_runs_cover_every_format_and_can_be_told_apart():
    runs = [unpack(name) for name in NAMES]
    assert {old.config["format_version"] for old in runs} == {1, 2, 3, 4}
    assert len({old.script for old in runs}) == 4
    assert len({tuple(old.result["eval_returns"]) for old in runs}) == len(runs)
    for old in runs:
        for output, later in zip(old.outputs, old.later_outputs, strict=True):
            assert output.std(dim=0).max() > 0.01 * output.abs().max()
            assert (output - later).abs().max() > 0.005 * output.abs().max()


@every_run
def test_a_stored_run_loads_with_its_old_outputs(name):
    old = unpack(name)
    assert_outputs(old, old.outputs)
    for file in ("result.json", "model.pt"):  # as if it were unfinished
        Path("run", file).unlink()
    assert_outputs(old, old.outputs)


@every_run
def test_a_stored_run_evaluates_to_its_old_returns(name):
    old = unpack(name)
    files = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    assert main(old.script, ["--eval-only", "--run-dir", "run", "--no-cuda"]) == 0
    (report,) = Path("run").glob("eval-*.json")
    assert read("run", report.name)["eval_returns"] == old.result["eval_returns"]
    assert read("run", report.name)["protocol"].items() >= old.result["protocol"].items()
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize("same_command", [True, False], ids=["same-command", "run-dir-alone"])
@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_goes_on_as_its_own_code_would(name, same_command):
    """W6: Breakout keeps its FIRE at reset. The outputs depend on the optimizer, the replay and every old value."""
    old = unpack(name)
    lines = rows("run")
    words = old.words if same_command else ["--no-cuda", "--eval-episodes", "1"]
    words += ["--stop-at", "120"] * (old.config["total_timesteps"] > 120)
    assert main(old.script, [*words, "--run-dir", "run"]) == 0

    result = read("run")
    assert result["global_step"] == 120
    assert rows("run")[: len(lines)] == lines
    assert read("run", "config.json").items() >= old.config.items()
    for key in old.result["protocol"].keys() - {"eval_policy"}:
        assert result["protocol"][key] == old.result["protocol"][key], key
    assert_outputs(old, old.later_outputs, tolerance=1e-3)

    assert [version["from_step"] for version in result["code"]] == [0, 60]
    assert result["code"][0]["git_commit"] == old.config["git_commit"]
    assert read("run", "result-step-60.json")["eval_returns"] == old.result["eval_returns"]


@every_run
def test_a_stored_run_keeps_the_values_that_it_began_with(capsys, name):
    old = unpack(name)
    assert main(old.script, [*old.words, "--run-dir", "run", "--dry-run"]) == 0
    in_force = json.loads(capsys.readouterr().out)
    kept = old.config.keys() - {"stop_at", "export_replay", "exp_name", "dry_run"}
    kept -= {"script", "format_version", "versions", "git_commit"}
    expected = {key: old.config[key] for key in kept}
    if "Breakout" in old.config["env_id"]:  # the starts that were then the default
        expected["env_kwargs"] = '{"noop_max": 30, "noop_min": 0, "use_fire_reset": true}'
    assert {key: in_force[key] for key in kept} == expected


def test_a_stored_run_says_which_of_its_values_are_no_longer_the_presets(capsys):
    old = unpack("format-1-dqn-tiny")
    assert main(DQN, [*old.words, "--run-dir", "run", "--stop-at", "62"]) == 0
    output = "".join(capsys.readouterr())
    assert "--network" in output and "--adam-eps" in output
    assert main(DQN, [*old.words, "--run-dir", "run", "--network", "thin"]) == 2
    assert "--network" in capsys.readouterr().err


def transitions(path):
    with np.load(path) as file:
        replay = dict(file)
    return Counter(
        (replay["images"][frames].tobytes(), replay["vectors"][frames].tobytes(), *numbers)
        for frames, *numbers in zip(
            np.hstack([replay["obs"], replay["next_obs"]]),
            *(replay[key].tolist() for key in ("actions", "returns", "discounts")),
            strict=True,
        )
    )


@pytest.mark.parametrize("name", [name for name in NAMES if "-dqn-" in name])
def test_a_stored_run_keeps_its_whole_replay(name):
    """A full buffer gives up a few transitions to the frames that one more step brings."""
    old = unpack(name)
    assert main(DQN, [*old.words, "--run-dir", "run", "--stop-at", "62", "--export-replay"]) == 0
    displaced = 6 if old.config["buffer_size"] < 60 else 0
    before, after = transitions("replay.npz"), transitions("run/replay.npz")
    assert before.total() > 25
    assert (before - after).total() <= displaced

    # The new checkpoint shares its frames with the old one.
    assert main(DQN, [*old.words, "--run-dir", "run", "--stop-at", "64", "--export-replay"]) == 0
    assert (after - transitions("run/replay.npz")).total() <= displaced
    assert len(checkpoints("run")) == 3


@pytest.mark.parametrize("name", [name for name in NAMES if not re.search("a3c|adqn|breakout", name)])
def test_old_weights_in_a_new_run_mean_what_they_meant_or_are_refused(capsys, name):
    """Inputs that are now scaled, padded or left unmagnified must not reach weights that never saw them so."""
    old = unpack(name)
    network = ["--network", old.config["network"], "--learning-rate", "1e-20"]
    status = main(old.script, [*old.words, *network, "--load-model", "run", "--run-dir", "new", "--stop-at", "20"])
    if status == 2:
        assert "--load-model" in capsys.readouterr().err
    else:
        assert_outputs(old, old.outputs, "new")
