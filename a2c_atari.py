"""Synchronous advantage actor-critic (A2C) with generalized advantage estimation.

    python a2c_atari.py --env-id BreakoutNoFrameskip-v4
    python a2c_atari.py --env-id PongNoFrameskip-v4 --preset fast

Mnih et al. 2016, Asynchronous methods for deep reinforcement learning: arxiv.org/abs/1602.01783
Schulman et al. 2016, Generalized advantage estimation: arxiv.org/abs/1506.02438
Fortunato et al. 2018, Noisy networks for exploration: arxiv.org/abs/1706.10295

Departures from the papers:
- As in OpenAI's A2C, one network steps all environments together, has the Nature DQN's layers, averages the loss
  over the rollout, and keeps the learning rate constant.
- Lambda is 0.95. The published A2C is --gae-lambda 1.
- Noisy layers, which are off by default, use factorised noise, and leave the entropy bonus to --ent-coef.
- Truncated episodes are bootstrapped.
"""

import common.api  # isort: skip  (first, because it configures torch's threads)

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from annotated_types import Gt, Le
from gymnasium.wrappers import AtariPreprocessing, RepeatAction
from torch import Tensor, nn

from common import FREE, Flags, Obs, Run, Task, TimeStep, device, quick
from common.flags import BelowOne, Fraction, Needs, Positive, Size, Weight


@dataclass
class Args(Flags):
    """A type such as Size or Fraction is an int or float with a range. FREE flags may change on a resume."""

    # Acting
    num_envs: Annotated[Size, Le(4096)] = 16
    """environments that act at once"""
    num_steps: Size = 5
    """steps of each environment in a rollout"""
    eval_greedy: Annotated[bool, FREE] = False
    """in evaluation, take the likeliest action, not a sampled one"""

    # Network
    network: Literal["nature", "small", "thin", "compact", "tiny", "board"] = "nature"
    """the convolutions, from the script's CONVOLUTIONS; unless it is given, images of up to 20 x 20 get board"""
    hidden_size: Annotated[Size, Le(4096)] = 512
    """units in the last hidden layer"""
    layer_norm: bool = False
    """apply layer normalisation to the last hidden layer"""
    center_frames: bool = False
    """subtract the mean image of random play from the network's input, and scale it up fourfold"""
    pad_frames: bool = True
    """pad images with zeros, so that the strides of the convolutions leave no pixel unseen"""
    scale_inputs: bool = True
    """rescale inputs that random play shows to be far from a scale of 1; Atari screens never are"""
    noisy: bool = False
    """explore with noisy layers, as the last hidden layer and the heads"""

    # Loss
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """lambda of generalized advantage estimation: 0 bootstraps after one step, 1 only at the end of the rollout"""
    ent_coef: Weight = 0.01
    """the weight of the entropy bonus"""
    anneal_entropy: bool = False
    """anneal --ent-coef linearly to 0 over the whole run"""
    vf_coef: Weight = 0.25
    """the weight of the value loss"""
    norm_adv: bool = False
    """standardise the advantages of each rollout"""
    norm_rewards: bool = False
    """divide rewards by the running standard deviation of the discounted return"""

    # Optimization
    optimizer: Literal["rmsprop", "adam"] = "rmsprop"
    """RMSProp as published, with epsilon inside the root, or Adam"""
    learning_rate: Positive = 7e-4
    """the optimizer's learning rate"""
    anneal_lr: bool = False
    """anneal the learning rate linearly to 0"""
    anneal_fraction: Annotated[Fraction, Gt(0), Needs("anneal_lr")] = 1.0
    """the last fraction of the run, over which the learning rate is annealed"""
    optimizer_eps: Positive = 1e-5
    """the optimizer's epsilon"""
    optimizer_decay: BelowOne = 0.99
    """the decay of the average of squared gradients: RMSProp's alpha, Adam's second beta"""
    max_grad_norm: Annotated[float, Gt(0)] = 0.5
    """clip the gradient's norm to this; inf for no clipping"""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        return {"network": "board"} if task.is_board else {}


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "fast": {
        "total_timesteps": 1_600_000,
        "precision": "auto",
        "center_frames": True,
        "network": "compact",
        "hidden_size": 256,
        "layer_norm": True,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "anneal_entropy": True,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "anneal_lr": True,
        "anneal_fraction": 0.5,
    },
}

CONVOLUTIONS = {  # filters, kernel, stride
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],  # Mnih et al. 2015
    "small": [(16, 8, 4), (32, 4, 2)],  # Mnih et al. 2016
    "thin": [(16, 4, 4), (32, 3, 2), (32, 4, 2)],
    "compact": [(32, 4, 4), (32, 3, 2), (64, 4, 2)],
    "tiny": [(32, 4, 4), (32, 3, 2), (64, 3, 2)],  # blind to the last 8 rows and columns; no preset has it
    "board": [(16, 3, 1)],  # Young and Tian 2019
}


def make_env(args: Args) -> gym.Env[Any, Any]:
    """One environment, for training and evaluation alike. Your wrappers go here.

    The vector environment stacks the frames, and resizes those of other tasks than Atari.
    """
    env = common.make(args)  # gym.make(--env-id, **--env-kwargs); an Atari game starts with random no-ops
    if common.is_atari_screen(env):  # repeats each action, takes the maximum of its last two frames, and resizes
        skip, size = args.frame_skip or 4, args.frame_size or 84
        env = AtariPreprocessing(env, noop_max=0, frame_skip=skip, screen_size=size, grayscale_obs=bool(args.grayscale))
    elif args.frame_skip and args.frame_skip > 1:
        env = RepeatAction(env, args.frame_skip)
    return env


def learning_signal(args: Args, timestep: TimeStep) -> tuple[Tensor, Tensor]:
    """The rewards to learn from, and where nothing is bootstrapped. Logged returns stay the task's own."""
    rewards = timestep.reward.clamp(-1, 1) if args.clip_rewards else timestep.reward
    if args.reward_scale != 1 or args.negative_reward_penalty:
        rewards = rewards * args.reward_scale - args.negative_reward_penalty * timestep.given_up
    return rewards, timestep.terminated | timestep.life_lost if args.terminal_on_life_loss else timestep.terminated


def init_orthogonal(part: nn.Module, gain: float) -> None:
    """Orthogonal weights, and biases of 0: random ones would drown out the signal from a ball of a few pixels."""
    for layer in part.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def make_encoder(args: Args, channels: int) -> nn.Module:
    """The layers over the image. Any others can take their place: the trunk measures what comes out."""
    layers = nn.Sequential()
    for filters, kernel, stride in CONVOLUTIONS[args.network]:
        layers.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)])
        channels = filters
    return layers


class Trunk(nn.Module):
    """An encoder over the image and a layer over the vector, whichever the task has, joined in `width` units."""

    def __init__(self, args: Args, task: Task, width: int, dense: type[nn.Linear]) -> None:
        super().__init__()
        self.precision = args.precision
        self.inputs = task.inputs(args.center_frames, args.scale_inputs)  # their statistics, saved with the weights
        # Small images are magnified until the convolutions fit, whose strides cover a side of 36, 52, 68, 84, ...
        *sides, channels = task.image_shape
        least, stride = (
            (3, 1) if args.network == "board" else (36, 16 if args.pad_frames or args.network == "thin" else 1)
        )
        self.size = tuple(side * math.ceil(least / max(1, side)) for side in sides)
        self.padding = (0, (least - self.size[1]) % stride, 0, (least - self.size[0]) % stride)

        self.image = make_encoder(args, channels * self.inputs.stack) if channels else None
        size, units = self.inputs.vector_size, min(args.hidden_size, 128)
        self.vector = nn.Sequential(nn.Linear(size, units), nn.ReLU(inplace=True)) if size else None
        with torch.no_grad():
            features = self.eval().encode(task.blank_obs()).shape[1]
        self.join = dense(features, width)
        self.norm = nn.LayerNorm(width) if args.layer_norm else nn.Identity()
        self.train().to(memory_format=torch.channels_last)

    def pixels(self, obs: Obs) -> Tensor:
        """What the encoder sees: pixels from 0 to 1 or, with --center-frames, 4 x their distance from the mean."""
        pixels, gain = obs.pixels(), 1 / self.inputs.brightest  # 1 / 255 on Atari
        if self.inputs.mean_frame is not None:
            pixels, gain = pixels.sub_(self.inputs.mean_frame.permute(2, 0, 1)), 4 * gain
        pixels = pixels.mul_(gain)
        if pixels.shape[2:] != self.size:
            pixels = F.interpolate(pixels, self.size)
        return F.pad(pixels, self.padding) if any(self.padding) else pixels

    def encode(self, obs: Obs) -> Tensor:
        """The features of the image and of the vector, side by side."""
        obs, features = self.inputs(obs), []
        with device.autocast(self.precision, obs.device):
            if self.image is not None:
                features.append(self.image(self.pixels(obs)).flatten(1))
            if self.vector is not None:
                features.append(self.vector(self.inputs.vector(obs)))  # states one-hot, raw units standardised
        return torch.cat(features, dim=1) if len(features) > 1 else features[0]

    def hidden_layer(self, features: Tensor) -> Tensor:
        """The last hidden layer, (N, width)."""
        with device.autocast(self.precision, features.device):
            hidden = self.join(features)
        return F.relu(self.norm(hidden.float()))

    def forward(self, obs: Obs) -> Tensor:
        return self.hidden_layer(self.encode(obs))


class NoisyDense(quick.Linear):
    """y = (W + sigma_W * outer(f(e_out), f(e_in))) x + b + sigma_b * f(e_out), where f(e) = sign(e) sqrt(|e|).

    The noise stays as it is until `resample`. In evaluation there is none.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, 0.5 / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, 0.5 / math.sqrt(inputs)))
        self.noise: Tensor = nn.Buffer(torch.zeros(inputs + outputs), persistent=False)

    def resample(self) -> None:
        normal = torch.randn_like(self.noise)
        self.noise.copy_(normal.sign() * normal.abs().sqrt())

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        noise_in, noise_out = self.noise.split([self.in_features, self.out_features])
        return super().forward(x) + F.linear(x * noise_in, self.weight_sigma, self.bias_sigma) * noise_out


class ActorCritic(nn.Module):
    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.eval_greedy = args.eval_greedy
        dense = NoisyDense if args.noisy else quick.Linear
        self.trunk = Trunk(args, task, args.hidden_size, dense)
        self.actor = dense(args.hidden_size, task.num_actions)
        self.critic = dense(args.hidden_size, 1)
        for part, gain in (self.trunk, math.sqrt(2)), (self.actor, 0.01), (self.critic, 1.0):
            init_orthogonal(part, gain)

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, (..., A), and values, (...), from the trunk's features."""
        hidden, shape = self.trunk.hidden_layer(features.flatten(0, -2)), features.shape[:-1]
        return self.actor(hidden).unflatten(0, shape), self.critic(hidden).view(shape)

    def forward(self, obs: Obs) -> tuple[Tensor, Tensor]:
        return self.heads(self.trunk.encode(obs))

    def policy(self) -> tuple[Callable[[TimeStep], Tensor], str]:
        """How the network acts in evaluation, and that in words for result.json."""

        def act(timestep: TimeStep) -> Tensor:
            logits, _ = self(timestep.obs)
            return logits.argmax(dim=1) if self.eval_greedy else sample(logits)

        return act, "greedy" if self.eval_greedy else "sampled"


class Rollout(NamedTuple):
    """T steps of N environments: each field is (T, N, ...). One step alone is a Rollout without the first axis."""

    obs: Obs
    features: Tensor  # the trunk's, from acting
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    final_values: Tensor  # of the true final observation; read only where an episode was truncated


class RewardScaler(nn.Module):
    """Divides rewards by the standard deviation of all discounted returns so far.

    No mean is subtracted: that would change which policy is best wherever the agent can end an episode.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gamma = args.gamma
        self.returns = torch.zeros(args.num_envs, dtype=torch.float64)
        self.moments: Tensor = nn.Buffer(torch.zeros(3, dtype=torch.float64))  # count, sum, sum of squares

    def forward(self, rewards: Tensor, ended: Tensor) -> Tensor:
        self.returns = self.gamma * self.returns + rewards
        self.moments += (self.returns.unsqueeze(1) ** torch.arange(3)).sum(dim=0)
        self.returns *= ~ended
        mean, mean_square = self.moments[1:] / self.moments[0]
        variance = mean_square - mean**2
        if variance <= 1e-6 * mean_square:  # every return so far is the same
            return rewards.sign()
        return rewards / variance.sqrt().float()


class RMSProp(quick.Optimizer):
    """v = alpha v + (1 - alpha) g^2, starting at 1; w -= lr g / sqrt(v + eps).

    torch's own starts at 0 and adds eps outside the root, and A2C scores differently with it.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, alpha: float, eps: float) -> None:
        super().__init__(weights, {"lr": lr, "alpha": alpha, "eps": eps})
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["square"] = torch.ones_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        grads, squares = [weight.grad for weight in weights], [self.state[weight]["square"] for weight in weights]
        torch._foreach_mul_(squares, group["alpha"])  # each of these lines is one launch for all the tensors
        torch._foreach_addcmul_(squares, grads, grads, 1 - group["alpha"])
        rates = torch._foreach_add(squares, group["eps"])
        torch._foreach_rsqrt_(rates)
        torch._foreach_mul_(rates, -group["lr"])
        torch._foreach_addcmul_(weights, grads, rates)


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def entropy_weight(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the whole run."""
    return args.ent_coef * (max(0.0, 1 - step / args.total_timesteps) if args.anneal_entropy else 1.0)


def sample(logits: Tensor) -> Tensor:
    """A draw from softmax(logits) for each row: adding Gumbel noise makes the argmax one."""
    return (logits.detach() - torch.empty_like(logits).exponential_().log()).argmax(dim=1)


def act(network: ActorCritic, obs: Obs) -> tuple[Tensor, Tensor]:
    """Sampled actions, and the trunk's features for `update` to reuse. A GPU gives none: there one pass is quicker."""
    with torch.set_grad_enabled(obs.device.type == "cpu"):
        features = network.trunk.encode(obs)
    with torch.no_grad():
        actions = sample(network.actor(network.trunk.hidden_layer(features)))
    return actions, features if features.requires_grad else features[:, :0]


def gae(rollout: Rollout, values: Tensor, bootstrap: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = delta_t + gamma lambda A_{t+1} within an episode, where delta_t = r_t + gamma V_{t+1} - V_t.

    values: (T, N). bootstrap: (N,), the values after the last step. Returns (T, N).
    """
    next_values = torch.where(rollout.truncated, rollout.final_values, torch.cat([values[1:], bootstrap[None]]))
    advantages = rollout.rewards + gamma * next_values * ~rollout.terminated - values
    decay = gamma * lam * ~(rollout.terminated | rollout.truncated)
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def actor_critic_loss(
    args: Args, logits: Tensor, values: Tensor, actions: Tensor, advantages: Tensor, ent_coef: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean of -A log pi(a) + vf_coef (R - V)^2 - ent_coef H(pi), where R = A + V. Also returns the metrics.

    logits: (T, N, A). The others: (T, N).
    """
    returns = advantages + values.detach()
    explained_variance = 1 - advantages.var(correction=0) / returns.var(correction=0).clamp(min=1e-8)
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    log_probs = F.log_softmax(logits, dim=-1)
    probs = log_probs.exp()

    policy_loss = -(advantages * log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)).mean()
    value_loss = F.mse_loss(values, returns)
    entropy = -(probs * log_probs).sum(dim=-1).mean()
    metrics = {
        "losses/policy_loss": policy_loss.detach(),
        "losses/value_loss": value_loss.detach(),
        "losses/entropy": entropy.detach(),
        "losses/explained_variance": explained_variance,
        "charts/max_action_prob": probs.detach().amax(dim=-1).mean(),
    }
    return policy_loss + args.vf_coef * value_loss - ent_coef * entropy, metrics


def make_optimizer(args: Args, network: nn.Module) -> torch.optim.Optimizer:
    lr, decay, eps = args.learning_rate, args.optimizer_decay, args.optimizer_eps
    if args.optimizer == "adam":
        return quick.Adam(network.parameters(), lr, (0.9, decay), eps)
    return RMSProp(network.parameters(), lr, decay, eps)


def update(
    args: Args,
    network: ActorCritic,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    next_obs: Obs,
    lr: float,
    ent_coef: float,
) -> dict[str, Tensor]:
    """One gradient step on a rollout. Returns the metrics."""
    features = rollout.features  # REUSED from acting, with their graph; to take a second step, always encode afresh
    if not features.requires_grad:
        features = network.trunk.encode(rollout.obs.flatten(0, 1)).unflatten(0, rollout.actions.shape)
    logits, values = network.heads(features)
    with torch.no_grad():
        _, bootstrap = network(next_obs)
        advantages = gae(rollout, values, bootstrap, args.gamma, args.gae_lambda)
    loss, metrics = actor_critic_loss(args, logits, values, rollout.actions, advantages, ent_coef)

    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    grad_norm = quick.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    return {**metrics, "losses/grad_norm": grad_norm}


def train(args: Args) -> dict[str, Any]:
    """Train, or resume the run in args.run_dir. Returns what result.json holds."""
    with Run(args, make_env) as run:
        args = run.args  # with every value in force
        network = run.prepare(ActorCritic(args, run.task))
        if run.nothing_to_train:  # a finished run, --eval-only or --dry-run
            return run.finish()
        optimizer = make_optimizer(args, network)
        scaler = RewardScaler(args)
        run.start(network, optimizer=optimizer, scaler=scaler)  # what is saved, and restored on a resume
        # On a CPU these are the functions themselves. They take tensors to a GPU and back, as CUDA graphs if asked.
        choose = run.graphed(partial(act, network))
        learn = run.graphed(partial(update, args, network, optimizer), optimizer)

        noisy_layers = [layer for layer in network.modules() if isinstance(layer, NoisyDense)]
        envs = run.make_envs()
        timestep = envs.reset()
        while run.running():  # which logs, evaluates and checkpoints when they are due
            lr, ent_coef = learning_rate(args, run.step), entropy_weight(args, run.step)
            for layer in noisy_layers:
                layer.resample()

            steps = []
            for _ in range(args.num_steps):
                obs = timestep.obs
                actions, features = choose(obs)
                timestep = envs.step(actions)  # raw rewards, and Gymnasium's info
                final_values = torch.zeros(args.num_envs)
                if timestep.truncated.any():
                    final_values = network(timestep.final_obs)[1].detach().cpu()
                rewards, terminated = learning_signal(args, timestep)
                if args.norm_rewards:
                    rewards = scaler(rewards, terminated | timestep.truncated)
                steps.append(Rollout(obs, features, actions, rewards, terminated, timestep.truncated, final_values))
                run.advance(args.num_envs, timestep.episodes)

            rollout = Rollout._make(map(torch.stack, zip(*steps, strict=True)))
            metrics = learn(rollout, timestep.obs, lr, ent_coef)
            run.metrics.update({**metrics, "charts/learning_rate": lr})
        return run.finish()


def load(run_dir: str | Path) -> ActorCritic:
    """The trained network of a run. It maps a batch of observations to logits and values."""
    return common.load_network(run_dir, Args, make_env, ActorCritic)


if __name__ == "__main__":
    common.launch(train, Args)
