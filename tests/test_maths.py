import copy
import inspect
import math
import operator
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    A2C,
    A3C,
    ADQN,
    DQN,
    PPO,
    SCRIPTS,
    add,
    column,
    each,
    network_class,
    task_for,
    train,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn, tensor

from common import Obs, device, quick
from common.envs.vector import Envs, seeds
from common.run.settings import settle

CPU = torch.device("cpu")


def rollout(script, **columns):
    shape = columns["rewards"].shape
    blank = {name: torch.zeros(shape, dtype=bool if name.endswith("ted") else None) for name in script.Rollout._fields}
    return script.Rollout(**blank | columns)


def dqn_parts(extra, place=CPU, script=DQN):
    torch.manual_seed(0)
    task = task_for(script, extra)
    envs, replay = Envs(task, seeds(4, 0)), script.Replay(task.args, task, CPU)
    replay.start(envs.reset())
    for actions in torch.randint(2, (60, 4)):
        add(replay, actions, envs.step(actions))
    return task.args, *(script.QNetwork(task.args, task).to(place) for _ in range(2)), replay


@each(A2C, A3C, PPO)
@pytest.mark.parametrize(("ending", "expected"), [("truncated", [1.25, 1]), ("terminated", [0.25, -3])])
def test_gae_at_the_end_of_an_episode(script, ending, expected):
    """M2."""
    steps = rollout(
        script,
        rewards=torch.ones(2, 1),
        final_values=tensor([[0.0], [8.0]]),
        **{ending: tensor([[False], [True]])},
    )
    assert script.gae(steps, tensor([[2.0], [4.0]]), tensor([100.0]), 0.5, 0.5).ravel().tolist() == expected


@pytest.mark.parametrize(("ending", "expected"), [("truncated", [3.5, 5, 51]), ("terminated", [1.5, 1, 51])])
def test_each_step_gets_its_longest_return(ending, expected):
    """M2, for Q-learning."""
    ends = {ending: tensor([[False], [True], [False]])}
    steps = rollout(ADQN, rewards=torch.ones(3, 1), next_values=tensor([[7.0], [8.0], [100.0]]), **ends)
    assert ADQN.n_step_returns(steps, 0.5).ravel().tolist() == expected


@given(st.integers(1, 8), st.integers(0, 999), st.floats(0, 1))
def test_gae_with_lambda_one_is_the_n_step_return(length, seed, gamma):
    torch.manual_seed(seed)
    rewards, values, next_values = torch.randn(3, length, 4)
    endings = torch.randint(5, (length, 4))
    shared = {"rewards": rewards, "terminated": endings == 0, "truncated": endings == 1}
    advantages = A2C.gae(rollout(A2C, final_values=next_values, **shared), values, next_values[-1], gamma, 1.0)
    returns = ADQN.n_step_returns(rollout(ADQN, next_values=next_values, **shared), gamma)
    assert torch.allclose(advantages + values, returns, atol=1e-5)


def test_importance_weights_multiply_their_own_losses():
    """M4."""
    _, _, _, replay = dqn_parts("--prioritized-replay-alpha 1 --prioritized-replay-eps 1e-30")
    slots = torch.arange(4)
    replay.reprioritize(slots, tensor([1.0, 2, 3, 4]))
    replay.priorities.sample = lambda count: slots.numpy()
    errors = (2 * tensor([1.0, 4, 9, 16])).sqrt()
    assert DQN.weighted_huber(torch.zeros(4), errors, replay.sample(1.0).weights, math.inf) == pytest.approx(2.5)


@pytest.mark.parametrize(("delta", "expected"), [(1, 2.5), (2, 4), (math.inf, 4.5)])
def test_huber_delta(delta, expected):
    assert DQN.weighted_huber(tensor([0.0]), tensor([3.0]), tensor([1.0]), delta) == expected


@pytest.mark.parametrize(("flag", "expected"), [("--double-q", 3), ("--no-double-q", 10)])
def test_double_q_target(flag, expected):
    """M7, through the real update."""
    args, network, target, replay = dqn_parts(f"--no-dueling {flag}")
    for net, q in ((network, [1.0, 2.0]), (target, [10.0, 3.0])):
        net.actions.load_state_dict({"weight": torch.zeros(2, 32), "bias": tensor(q)})
    batch = replay.sample(1.0)._replace(returns=torch.zeros(32), discounts=torch.ones(32))
    td_errors, _ = DQN.update(args, network, target, torch.optim.SGD(network.parameters(), 0), batch, 0.0)
    assert (td_errors + tensor([1.0, 2.0])[batch.actions] == expected).all()


def test_advantage_learning_lowers_a_target_by_a_part_of_its_gap():
    """The gaps are the online network's, up to 1, and pass no gradient."""
    args, network, target, replay = dqn_parts("--no-dueling --advantage-learning 0.5 --huber-delta inf")
    batch = replay.sample(0.0)._replace(returns=torch.zeros(32), discounts=torch.zeros(32))
    for best, lowered_by in ((0.4, 0.2), (3.0, 0.5)):
        network.actions.load_state_dict({"weight": torch.zeros(2, 32), "bias": tensor([0, best])})
        td_errors, _ = DQN.update(args, network, target, torch.optim.SGD(network.parameters(), 0), batch, 0.0)
        torch.testing.assert_close(td_errors, -tensor([lowered_by, best])[batch.actions])
        torch.testing.assert_close(network.actions.bias.grad, batch.actions.bincount(-td_errors) / 32)


def test_with_everything_off_it_is_plain_dqn():
    """M8."""
    off = "--n-step 1 --no-dueling --no-double-q --prioritized-replay-alpha 0"
    args, network, target, replay = dqn_parts(f"{off} --env-id BreakoutNoFrameskip-v4 --hidden-size 512")

    def plain(ours):
        layers = [
            nn.Conv2d(4, 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
        ]
        twin = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4))
        twin.load_state_dict(dict(zip(twin.state_dict(), ours.state_dict().values(), strict=True)))
        return twin

    online, frozen, batch = plain(network), plain(target), replay.sample(0.4)
    assert set(batch.discounts.tolist()) == {0, tensor(0.99).item()}
    y = batch.returns + 0.99 * (batch.discounts > 0) * frozen(batch.next_obs.image[..., 0] / 255).max(1).values.detach()
    loss = F.smooth_l1_loss(online(batch.obs.image[..., 0] / 255)[range(32), batch.actions], y)
    loss.backward()

    _, metrics = DQN.update(args, network, target, torch.optim.SGD(network.parameters(), 0), batch, 0.0)
    assert metrics["losses/td_loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    for ours, theirs in zip(network.parameters(), online.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-3 * theirs.grad.norm()


def test_dueling_q_values_average_to_the_value():
    _, network, _, replay = dqn_parts("")
    obs = replay.sample(1.0).obs
    assert torch.allclose(network(obs).mean(1), network.value(network.trunk(obs)[:, :32])[:, 0], atol=1e-6)


def test_the_update_reads_nothing_back_to_the_host():
    """Tensors on the meta device have shapes and no values, so a read, or a shape that depends on one, raises."""
    meta = torch.device("meta")
    args, network, target, replay = dqn_parts("--env-id BreakoutNoFrameskip-v4", meta)
    batch = device.move(replay.sample(0.5), meta)
    td_errors, metrics = DQN.update(args, network, target, torch.optim.SGD(network.parameters(), 0.1), batch, 0.0)
    assert td_errors.shape == (32,)
    assert all(value.is_meta for value in metrics.values())


@pytest.mark.parametrize("reused", [False, True])
def test_a2cs_update_reads_nothing_back_to_the_host(reused):
    task = task_for(A2C, "--env-id BreakoutNoFrameskip-v4 --noisy --norm-adv")
    network = A2C.ActorCritic(task.args, task).to("meta")
    optimizer, obs = A2C.make_optimizer(task.args, network), Envs(task, seeds(2, 0)).reset().obs.to("meta")
    with torch.set_grad_enabled(reused):
        features = torch.stack([network.trunk.encode(obs) for _ in range(3)])
    zeros = torch.zeros(3, 2, device="meta")
    steps = A2C.Rollout(torch.stack([obs] * 3), features, zeros.long(), zeros, zeros.bool(), zeros.bool(), zeros)
    metrics = A2C.update(task.args, network, optimizer, steps, obs, *torch.zeros(2, device="meta"))
    assert all(value.is_meta for value in metrics.values())
    assert network.trunk.image[0].weight.grad is not None


@pytest.mark.parametrize("limit", [0.01, 1e6, math.inf])
def test_gradients_are_clipped_as_torch_clips_them(limit):
    ours = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    theirs, x = copy.deepcopy(ours), torch.randn(2, 3, 5, 5)
    for layer in (ours, theirs):
        layer(x).square().sum().backward()
    assert torch.allclose(
        quick.clip_grad_norm_(ours.parameters(), limit), nn.utils.clip_grad_norm_(theirs.parameters(), limit)
    )
    assert all(torch.allclose(a.grad, b.grad) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True))


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1, "amsgrad": True}, {"weight_decay": 0.1, "decoupled_weight_decay": True}]
)
def test_adam_steps_as_torchs_does_and_they_share_a_state(options):
    ours = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 1, 1)).to(memory_format=torch.channels_last)
    ours.register_parameter("unused", nn.Parameter(torch.ones(2)))
    theirs, options = copy.deepcopy(ours), options | {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01}
    pairs = [
        (ours, quick.Adam(ours.parameters(), **options)),
        (theirs, torch.optim.Adam(theirs.parameters(), **options, fused=True)),
    ]
    for step, x in enumerate(torch.randn(6, 2, 3, 5, 5)):
        for layers, optimizer in pairs:
            optimizer.zero_grad()
            layers(x).square().sum().backward()
            optimizer.step()
        if step == 3:
            states = [copy.deepcopy(optimizer.state_dict()) for _, optimizer in pairs]
            for (_, optimizer), state in zip(pairs, reversed(states), strict=True):
                optimizer.load_state_dict(state)
    assert all(map(torch.equal, ours.parameters(), theirs.parameters(), strict=True))


def test_boltzmann_exploration_draws_from_the_softmax():
    _, network, _, _ = dqn_parts("--no-dueling")
    network.actions.load_state_dict({"weight": torch.zeros(2, 32), "bias": tensor([0.0, 1.0])})
    obs = Obs(torch.zeros(10_000, 1, 0, 0, 0), torch.zeros(10_000, 1, 4))
    assert network.act(obs, 0.0, 0.5).float().mean() == pytest.approx(1 / (1 + math.exp(-2)), abs=0.015)
    assert network.act(obs, 0.2).float().mean() == pytest.approx(0.9, abs=0.015)
    assert network.act(obs, 0.0).all()


@each(A2C, A3C)
def test_actions_are_drawn_from_the_policy(script):
    torch.manual_seed(0)
    counts = script.sample(tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3)).bincount()
    assert stats.chisquare(counts, [2000, 4000, 14_000]).pvalue > 0.01


@each(A2C, ADQN, A3C)
def test_rmsprop_has_eps_inside_the_root(script):
    """M9."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 3.0)
    layer.weight.grad = tensor([[2.0]])
    if script is A2C:
        A2C.RMSProp(layer.parameters(), lr=0.1, alpha=0.75, eps=0.5).step()
    else:
        script.SharedRMSProp(script.Args(optimizer_decay=0.75, optimizer_eps=0.5), layer).step(layer, layer, 0.1)
    average = 0.25 * 4 + (0.75 if script is A2C else 0)  # A2C's starts at one
    assert layer.weight.item() == pytest.approx(3 - 0.1 * 2 / math.sqrt(average + 0.5))


@each(A2C, A3C)
def test_the_actor_critic_loss(script):
    logits = tensor([[[0.25, 0.75], [0.5, 0.5]]]).log()
    steps = logits, tensor([[1.0, 4.0]]), tensor([[1, 0]])
    entropy = (stats.entropy([0.25, 0.75]) + math.log(2)) / 2
    loss, metrics = script.actor_critic_loss(script.Args(), *steps, tensor([[3.0, 1.0]]), 0.01)
    assert loss == pytest.approx(-(3 * math.log(0.75) + math.log(0.5)) / 2 + 0.25 * 5 - 0.01 * entropy)
    assert metrics["losses/explained_variance"] == 1 - 1 / 0.25
    assert metrics["charts/max_action_prob"] == pytest.approx(0.625)
    _, metrics = script.actor_critic_loss(script.Args(norm_adv=True), *steps, tensor([[3.0, 1.0]]), 0.01)
    assert metrics["losses/policy_loss"] == pytest.approx(-(math.log(0.75) - math.log(0.5)) / 2)
    assert metrics["losses/value_loss"] == 5


@each(A2C, A3C)
@pytest.mark.parametrize("norm_adv", [False, True])
def test_extreme_logits_stay_finite(script, norm_adv):
    """M10."""
    logits = tensor([[[1000.0, -1000.0]]], requires_grad=True)
    steps = logits, torch.zeros(1, 1), tensor([[1]])
    loss, metrics = script.actor_critic_loss(script.Args(norm_adv=norm_adv), *steps, torch.ones(1, 1), 0.01)
    loss.backward()
    assert all(value.isfinite().all() for value in (loss, logits.grad, *metrics.values()))


@each()
def test_the_learning_rate_falls_and_never_turns_negative(script):
    """M11, with a total that is no multiple of a rollout."""
    rates = column(
        train(script, "--anneal-lr --total-timesteps 203 --log-frequency 20 --learning-rate 1e-3"),
        "charts/learning_rate",
    )
    assert rates == sorted(rates, reverse=True)
    assert 0 <= rates[-1] < 1e-4 < rates[0]
    assert script.learning_rate(script.Args(anneal_lr=True, total_timesteps=203), 250) == 0


@pytest.mark.parametrize(("extra", "rate"), [("", 7e-4), ("--preset fast --no-anneal-lr", 1e-3)])
def test_a2c_keeps_its_learning_rate_unless_it_is_annealed(extra, rate):
    assert set(column(train(A2C, f"--log-frequency 100 {extra}"), "charts/learning_rate")) == {rate}


@pytest.mark.parametrize(("step", "weight"), [(0, 0.01), (50, 0.0075), (200, 0), (210, 0)])
def test_the_entropy_bonus_falls_over_the_whole_run_and_never_turns_negative(step, weight):
    assert A2C.entropy_weight(A2C.Args(preset="fast", total_timesteps=200), step) == pytest.approx(weight)
    assert A2C.entropy_weight(A2C.Args(total_timesteps=200), step) == 0.01


def test_noise_is_held_until_it_is_resampled():
    torch.manual_seed(0)
    layer, x = A2C.NoisyDense(5, 3), torch.randn(4, 5)
    layer.resample()
    noise_in, noise_out = layer.noise.split([5, 3])
    first = layer(x)
    weight = layer.weight + layer.weight_sigma * noise_out.outer(noise_in)
    assert torch.allclose(first, F.linear(x, weight, layer.bias + layer.bias_sigma * noise_out), atol=1e-6)
    assert torch.equal(layer(x), first)
    layer.resample()
    assert not torch.allclose(layer(x), first)
    assert torch.allclose(layer.eval()(x), F.linear(x, layer.weight, layer.bias), atol=1e-6)


def test_noise_changes_between_rollouts_and_not_within_one(monkeypatch):
    seen, forward = [], A2C.Trunk.hidden_layer
    monkeypatch.setattr(
        A2C.Trunk, "hidden_layer", lambda trunk, x: seen.append(trunk.join.noise[0].item()) or forward(trunk, x)
    )
    train(A2C, "--noisy --total-timesteps 60")
    assert [len(set(seen[i : i + 7])) for i in (0, 7, 14)] == [1, 1, 1]  # five steps, the update, the bootstrap
    assert len(set(seen)) == 3


def test_rewards_are_scaled_by_all_returns_so_far():
    torch.manual_seed(0)
    scaler, history, returns = A2C.RewardScaler(A2C.Args(num_envs=3, gamma=0.9)), [], torch.zeros(3)
    for _ in range(50):
        reward, ended = torch.randn(3) * 100 + 30, torch.rand(3) < 0.2
        returns = 0.9 * returns + reward
        history.append(returns)
        returns = returns * ~ended
        scaled = scaler(reward, ended)
        assert torch.allclose(scaled, reward / torch.cat(history).std(correction=0), rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_dense_is_linear(monkeypatch, rows, onednn):
    monkeypatch.setattr(quick, "ONEDNN", onednn)
    layer, x = quick.Linear(1024, 512), torch.randn(rows, 1024, requires_grad=True)
    assert torch.allclose(layer(x), F.linear(x, layer.weight, layer.bias), atol=1e-5)
    ours, theirs = (
        (y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]))
        for y in (layer(x), F.linear(x, layer.weight, layer.bias))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def image_trunk(stack, height=36, width=52, colours=3, dtype="uint8", extra=""):
    shape = f'{{"shape": [{height}, {width}, {colours}], "dtype": "{dtype}"}}'
    task = task_for(DQN, f"--env-id probes:Picture-v0 --env-kwargs '{shape}' --frame-stack {stack} {extra}")
    task.calibrates = False
    return DQN.Trunk(task.args, task, 8)


@given(st.integers(1, 3), st.integers(1, 5), st.sampled_from([1, 3]), st.booleans())
def test_the_network_gets_every_frame_as_channels(count, stack, colours, differentiable):
    trunk, mean = image_trunk(stack, colours=colours, extra="--center-frames"), torch.rand(36, 52, colours)
    trunk.inputs.mean_frame = mean.repeat_interleave(stack, dim=2)
    frames = torch.randint(256, (count, stack, 36, 52, colours), dtype=torch.uint8)
    expected = (frames - mean).permute(0, 4, 1, 2, 3).flatten(1, 2) * 4 / 255
    frames = frames.float().requires_grad_() if differentiable else frames
    torch.testing.assert_close(trunk.pixels(Obs(frames, None)), expected)


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize("colours", [1, 3])
def test_no_network_changes_its_input(place, stack, colours):
    """W8. Double Q-learning passes one batch through two networks."""
    trunk = image_trunk(stack, colours=colours, dtype="float32", extra="--center-frames").to(place)
    obs = Obs(torch.full((2, stack, 36, 52, colours), 200.0, device=place), torch.zeros(2, stack, 0, device=place))
    trunk(obs)
    assert obs.image._version == 0


@each()
def test_orthogonal_init_leaves_a_blank_frame_no_features_and_the_actions_nearly_equal(script):
    task = task_for(
        script, "--env-id PongNoFrameskip-v4 --network thin" + " --orthogonal-init" * (script not in (A2C, PPO))
    )
    network = network_class(script)(task.args, task)
    trunk, head = getattr(network, "core", network).trunk, getattr(network, "actor", None) or network.actions
    assert not trunk.eval()(torch.zeros(1, 4, 84, 84)).any()
    for layer, gain in (trunk.image[0], 2**0.5), (trunk.join, 2**0.5), (head, 0.01):
        rows = layer.weight.flatten(1) / gain
        rows = min(rows, rows.T, key=len)  # Rainbow's head has more outputs than inputs
        torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)))


def sees_every_pixel(script, preset, height, width):
    shape = {"shape": [height, width, 1]}
    args = script.Args(preset=preset, env_id="probes:Picture-v0", env_kwargs=shape, center_frames=False, hidden_size=4)
    task = settle(args.changed(precision="float32"), script.make_env, None)
    network = network_class(script)(task.args, task)
    trunk = getattr(network, "core", network).trunk
    for place, layer in enumerate(trunk.image):
        if isinstance(layer, nn.MaxPool2d):  # which looks at a whole window, but has a gradient for one pixel of it
            trunk.image[place] = nn.AvgPool2d(layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode)
    for weight in trunk.parameters():
        nn.init.constant_(weight, 0.1)
    frames = torch.ones(1, height, width, 1, requires_grad=True)
    trunk.encode(frames).sum().backward()
    return frames.grad.all()


@each()
@pytest.mark.parametrize("preset", ["paper", "fast"])
@settings(max_examples=6)
@given(st.integers(2, 130), st.integers(2, 130))
@example(84, 84)
@example(2, 7)
def test_every_preset_sees_every_pixel_at_any_size(script, preset, height, width):
    """W7. Strides that leave rows over would hide the bottom of the screen, where Breakout's paddle is."""
    assert {script.Args(preset=name).network for name in script.PRESETS.keys() - {"fast"}} == {script.Args.network}
    assert sees_every_pixel(script, preset, height, width)


@each(ADQN, A3C)
@given(st.integers(1, 6), st.integers(1, 3), st.booleans(), st.integers(0, 999))
def test_a_rollout_unrolls_as_it_was_played(script, length, count, lstm, seed):
    """M12, for the outputs and their gradients."""
    torch.manual_seed(seed)
    task = task_for(script, "--layer-norm --lstm" if lstm else "--layer-norm")
    core = script.Core(task.args, task)
    features, first = torch.randn(length, count, 32), torch.rand(length, count) < 0.3
    memory = first_memory = core.initial_state() + torch.randn(count, 1)
    played = []
    for t in range(length):
        hidden, memory = core(features[t], script.reset_state(memory, first[t]))
        played.append(hidden)
    ours, theirs = (
        (hidden, torch.autograd.grad(hidden.square().sum(), core.trunk.join.weight))
        for hidden in (core.unroll(features, first, first_memory), torch.stack(played))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_final_epsilons_follow_the_paper():
    drawn = ADQN.final_epsilons(ADQN.Args(num_envs=10_000))
    assert [(drawn == epsilon).float().mean() for epsilon in (0.1, 0.01, 0.5)] == pytest.approx(
        [0.4, 0.3, 0.3], abs=0.02
    )
    assert ADQN.final_epsilons(ADQN.Args(num_envs=2, end_e=0.25)).tolist() == [0.25, 0.25]


def test_bfloat16_changes_the_arithmetic_and_little_else():
    _, network, _, replay = dqn_parts("")
    lower, obs = copy.deepcopy(network), replay.sample(1.0).obs
    lower.trunk.precision = "bfloat16"
    assert lower(obs).dtype == torch.float32
    assert 0 < (lower(obs) - network(obs)).abs().max() < 0.02


@pytest.mark.parametrize(
    "name",
    [
        "init_orthogonal",
        "make_env",
        "learning_signal",
        "make_encoder",
        "Trunk",
        "linear_schedule",
        "learning_rate",
        "entropy_weight",
        "sample",
        "gae",
        "actor_critic_loss",
        "Core",
        "SharedRMSProp",
        "reset_state",
        "copy_tensors",
        "Residual",
        "RewardScaler",
        "Priorities",
        "Replay.start",
        "Replay.add",
        "Replay.flush",
        "Replay.store",
        "Replay.sample",
        "Replay.state_dict",
        "Replay.load_state_dict",
        "update_target",
    ],
)
def test_the_pieces_that_scripts_repeat_are_equal(name):
    """But for a choice of dense layer where there is a noisy one, and the networks that only some scripts have."""
    having = [script for script in SCRIPTS if hasattr(script, name.partition(".")[0])]
    copies = [inspect.getsource(operator.attrgetter(name)(script)) for script in having]
    own = r'(?s), dense: [^)]*|    if args.network == "(impala.*?ReLU\(\)|pooled.*?return .*?ReLU\(\)\])\)\n'
    assert len(copies) > 1
    assert len({re.sub(own, "", text).replace("= dense(", "= quick.Linear(") for text in copies}) == 1
    assert all(script.CONVOLUTIONS.items() <= DQN.CONVOLUTIONS.items() for script in SCRIPTS)
