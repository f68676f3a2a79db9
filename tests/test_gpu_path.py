"""What can be known of the GPU path without a GPU: its launches, counted on `meta`, and the command that proves it."""

import collections
import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import A2C, DQN, PPO, RAINBOW, ROOT, main, run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common import Run, device, graphs

META = torch.device("meta")


class Enough(BaseException):
    pass


class Launches(TorchDispatchMode):
    """Counts the operators that do work on the device. What the host reads back from it is zeros."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == graphs.HOST:
            self.counts["read"] += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        outputs = None if name == "_fused_adam_" else operator(*args, **kwargs)  # which `meta` does not have
        written = tree_leaves(args[0] if outputs is None else outputs)
        works = any(isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.numel() for tensor in written)
        self.counts[name] += works and not operator.is_view and "empty" not in name
        return outputs


class Recorded(graphs.Graphed):
    def warm_up(self, arguments):
        return self.function(*arguments)

    def capture(self, work):
        return lambda: None, work()


def launches(monkeypatch, script, flags):
    """The mean counts for one step of the environments, over 100 that come after every capture."""
    mode, advance, turns = Launches(), Run.advance, iter(range(130))

    def counted(self, *step):
        advance(self, *step)
        if (turn := next(turns)) == 29:
            mode.counts.clear()
        if turn == 129:
            raise Enough

    monkeypatch.setattr(device, "pick_device", lambda *_: META)
    monkeypatch.setattr(device, "place_buffer", lambda *_: META)
    monkeypatch.setattr(graphs, "Graphed", Recorded)
    monkeypatch.setattr(Run, "advance", counted)
    with pytest.raises(Enough), mode:
        main(script, f"--env-id BreakoutNoFrameskip-v4 --max-episode-steps 50 --log-frequency 9999 {flags}".split())
    return {name: count / 100 for name, count in mode.counts.items() if count}


@pytest.mark.parametrize(
    ("script", "flags", "reads"),
    [
        (DQN, "--learning-starts 20 --start-e 0.01", 2),
        (RAINBOW, "--learning-starts 20", 2),
        (A2C, "--num-envs 4", 1.2),
        (PPO, "--num-envs 2 --num-steps 20 --update-epochs 1", 1.25),
    ],
)
def test_graphs_leave_at_most_ten_operators_in_a_step(monkeypatch, script, flags, reads):
    """The host reads once to act and once for each update; and in A2C, the values of truncated episodes."""
    counts = launches(monkeypatch, script, f"{flags} --cudagraphs")
    assert 2 <= sum(counts.values()) <= 10, counts
    assert counts["read"] == pytest.approx(reads, abs=0.025)


def test_an_eager_update_of_a2c_passes_back_once_and_steps_all_tensors_together(monkeypatch):
    counts = launches(monkeypatch, A2C, "--num-envs 4")
    assert 5 * counts["convolution_backward"] == pytest.approx(3)
    assert 5 * counts["_foreach_addcmul_"] == pytest.approx(2) and "addcmul_" not in counts


def test_the_proof_runs_in_its_short_form_without_wandb_or_hypothesis(monkeypatch):
    for name in ("wandb", "hypothesis"):
        Path(f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", f"{Path.cwd()}:{ROOT}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    done = run([sys.executable, "-m", "benchmark.gpu", "--short"])
    assert done.returncode == 0, done.stdout + done.stderr
    findings = json.loads(Path("gpu-results.json").read_text())["findings"]
    assert [finding["passed"] for finding in findings if finding["passed"] is not None] == [True] * 4
    assert sum("beside Stable-Baselines3" in finding["name"] for finding in findings) == 2
