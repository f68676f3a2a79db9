"""A graphed update equals the eager one: on a GPU if there is one, and always on a stand-in for CUDA graphs."""

import pytest
import torch
from helpers import A2C, DQN, PPO, RAINBOW, REPLAYING, checkpoints, load, train
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common import Obs, device, graphs, quick
from common.errors import RunError
from common.graphs import Graphed

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Tape(TorchDispatchMode):
    """Repeats operators on the very tensors and numbers that they first had, as a graph does."""

    def __init__(self):
        super().__init__()
        self.operators, self.plays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a tensor back"
        outputs = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            self.operators.append((operator, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def play(self):
        self.plays += 1
        for operator, args, kwargs, outputs in self.operators if self.plays > 1 else []:  # recording was the first
            for old, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Taped(Graphed):
    def warm_up(self, arguments):
        return self.function(*arguments)

    def capture(self, work):
        with Tape() as tape:
            outputs = work()
        return tape.play, outputs


@pytest.mark.parametrize("where", ["stand-in", pytest.param("--cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("script", "extra"),
    [
        (DQN, "--target-network-frequency 24"),
        (DQN, "--target-network-frequency 24 --env-id PongNoFrameskip-v4 --network thin --batch-size 8"),
        pytest.param(DQN, "--target-network-frequency 24 --exp-name host-buffer", marks=needs_gpu),
        (DQN, "--target-network-frequency 1 --env-id user_tasks:Board-v0 --random-shift 2 --random-intensity 0.05"),
        (RAINBOW, "--target-network-frequency 24"),
        (PPO, "--num-steps 2 --max-episode-steps 7"),
        (A2C, "--num-steps 2 --noisy --norm-adv --anneal-entropy --max-episode-steps 7"),
        (A2C, "--num-steps 2 --optimizer adam --env-id PongNoFrameskip-v4 --network compact"),
    ],
)
def test_graphs_change_nothing_through_target_updates_a_falling_rate_and_a_resume(monkeypatch, where, script, extra):
    replays, call = [], Graphed.__call__
    monkeypatch.setattr(
        Graphed, "__call__", lambda self, *given: replays.append(bool(self.replay)) or call(self, *given)
    )
    if "host-buffer" in extra:
        monkeypatch.setattr(device, "place_buffer", lambda *_: CPU)
    if where == "stand-in":
        where = ""
        monkeypatch.setattr(graphs, "Graphed", Taped)
        monkeypatch.setattr(device, "pick_device", lambda *_: CPU)
        monkeypatch.setattr(quick, "clip_grad_norm_", nn.utils.clip_grad_norm_)  # these two as on a GPU
        monkeypatch.setattr(Obs, "pixels", lambda obs, real=Obs.pixels: real(obs.map(Tensor.float)))

    for name in ("--no-cudagraphs", "--cudagraphs"):
        for stop in (120, 200):
            schedule = f"--anneal-lr --learning-rate 1e-3 --total-timesteps 200 --stop-at {stop}"
            train(script, f"{extra} {schedule} {where} {name} --run-dir run{name}")
    eager, graphed = (load(checkpoints(f"run{name}")[-1]) for name in ("--no-cudagraphs", "--cudagraphs"))
    assert sum(replays) >= 15
    for part in {"network", "target"} & set(eager):
        torch.testing.assert_close(graphed[part], eager[part], atol=2e-5, rtol=0)
    if script in REPLAYING:
        torch.testing.assert_close(graphed["replay"]["tables"], eager["replay"]["tables"], atol=1e-3, rtol=0)


def test_the_stand_in_misses_what_a_graph_would_miss():
    """An argument reaches every replay. A Python number that the function reads for itself does not."""
    scale = [1.0]
    graphed = Taped(lambda x: x * scale[0], CPU, None)
    assert [graphed(float(x)).item() for x in range(6)] == list(range(6))
    scale[0] = 2.0
    assert graphed(7.0).item() == 7


def test_a_graphs_results_outlive_its_next_call_and_other_shapes_are_refused():
    graphed = Taped(lambda x: {"twice": 2 * x}, CPU, None)
    results = [graphed(torch.tensor([x, -x])) for x in range(8)]
    assert [result["twice"].tolist() for result in results] == [[2 * x, -2 * x] for x in range(8)]
    with pytest.raises(RunError, match="drop --cudagraphs"):
        graphed(torch.tensor([1]))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_tensors_of_any_type_and_layout_share_one_copy(where):
    tensors = [
        torch.rand(3, 5).T,
        torch.tensor(7),
        torch.rand(3) > 0.5,
        torch.zeros(4, 0),
        torch.rand(9).bfloat16()[::2],
    ]
    sent = device.move({"obs": Obs(*tensors[:2]), "rest": tensors[2:], "rate": 0.5}, torch.device(where))
    assert sent["rate"] == 0.5
    there = [sent["obs"].image, sent["obs"].vector, *sent["rest"]]
    back = device.move(device.unpack(device.pack(there, there[0].device), there), CPU)
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)


@needs_gpu
def test_an_upload_is_whole_even_if_its_source_changes_at_once():
    source = torch.arange(2**22)
    uploaded = device.move(source, torch.device("cuda"))
    source.zero_()
    assert torch.equal(uploaded.cpu(), torch.arange(2**22))
