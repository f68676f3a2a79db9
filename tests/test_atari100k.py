"""DrQ(eps): the augmentation, and the schedule of its preset."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DQN, column, main, same
from hypothesis import given
from hypothesis import strategies as st

from common import Obs


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), st.integers(0, 4), st.integers(0, 999))
def test_a_shift_is_a_crop_of_the_stack_padded_with_its_edges(height, width, colours, shift, seed):
    torch.manual_seed(seed)
    obs = Obs(torch.randint(256, (5, 4, height, width, colours), dtype=torch.uint8), torch.randn(5, 4, 2))
    moved = DQN.augment(obs, shift, 0)
    padded, places = F.pad(obs.image.float(), (0, 0, *[shift] * 4), "replicate"), range(2 * shift + 1)
    for ours, whole in zip(moved.image, padded, strict=True):
        assert any((ours == whole[:, y : y + height, x : x + width]).all() for y in places for x in places)
    assert moved.vector is obs.vector


def test_each_stack_draws_its_own_shift_and_gain():
    torch.manual_seed(0)
    dots = torch.zeros(4000, 2, 11, 11, 1)
    dots[:, :, 5, 5] = 1
    image = DQN.augment(Obs(dots, torch.zeros(4000, 2, 0)), 4, 0.05).image
    assert torch.equal(image[:, 0], image[:, 1])
    counts, gains = (image[:, 0, ..., 0] > 0).sum(0), image[:, 0].sum((1, 2, 3))
    assert counts[1:10, 1:10].sum() == 4000 and counts[1:10, 1:10].min() > 25
    assert [gains.min(), gains.mean(), gains.max(), gains.std()] == pytest.approx([0.9, 1, 1.1, 0.048], abs=0.002)


def test_the_preset_updates_and_copies_at_every_step_after_1600(monkeypatch):
    copied, update = [], DQN.update

    def watched(args, network, target, *rest):
        copied.append(same(network.state_dict(), target.state_dict()))
        return update(args, network, target, *rest)

    monkeypatch.setattr(DQN, "update", watched)
    flags = "--preset atari100k --env-id CartPole-v1 --hidden-size 8 --stop-at 1701 --eval-episodes 0 --no-cuda"
    assert main(DQN, [*flags.split(), "--run-dir", "run"]) == 0
    assert copied == [True] * 101
    assert column("run", "charts/epsilon")[-1] == pytest.approx(1 - 0.99 * 100 / 5000)
