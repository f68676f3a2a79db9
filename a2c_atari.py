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
- A time limit is no ending: returns bootstrap through it.
"""

import common  # noqa: F401  # isort: skip  (first, because it configures torch's threads)

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.device import Dense, autocast, clip_gradients, upload
from common.envs import TimeStep
from common.evaluate import Policy
from common.flags import FREE, BelowOne, Few, Flags, Fraction, Limit, Needs, Positive, Presets, Share, Size, Weight
from common.launch import launch
from common.observations import Obs
from common.run import Run
from common.task import Task


@dataclass
class Args(Flags):
    # A type such as Few or Fraction is an int or float with a range. FREE flags may change when a run is resumed.
    num_envs: Few = 16
    """environments that act at once"""
    num_steps: Size = 5
    """steps of each environment in a rollout"""
    network: Literal["nature", "small", "thin", "tiny"] = "nature"
    """the convolutions: those of Mnih et al. 2015, of Mnih et al. 2016, or one of two quick sets"""
    hidden_size: Few = 512
    """units in the last hidden layer"""
    layer_norm: bool = False
    """normalise the last hidden layer"""
    noisy: bool = False
    """explore with learnt noise in the last hidden layer and the heads"""

    gamma: Fraction = 0.99
    """the discount"""
    gae_lambda: Fraction = 0.95
    """0 bootstraps after one step, 1 only at the end of the rollout"""
    ent_coef: Weight = 0.01
    """the weight of the entropy bonus"""
    vf_coef: Weight = 0.25
    """the weight of the squared error of the value"""
    norm_adv: bool = False
    """standardise the advantages of each rollout"""
    norm_rewards: bool = False
    """divide rewards by the running standard deviation of the discounted return"""

    optimizer: Literal["rmsprop", "adam"] = "rmsprop"
    """RMSProp as published, with epsilon inside the root, or Adam"""
    learning_rate: Positive = 7e-4
    """the optimizer's step size"""
    anneal_lr: bool = False
    """lower the learning rate linearly to 0"""
    anneal_fraction: Annotated[Share, Needs("anneal_lr")] = 1.0
    """the last part of the run, over which it falls"""
    optimizer_eps: Positive = 1e-5
    """the optimizer's epsilon"""
    optimizer_decay: BelowOne = 0.99
    """of the average of squared gradients: RMSProp's alpha, Adam's second beta"""
    max_grad_norm: Limit = 0.5
    """longer gradients are scaled down to this"""
    eval_greedy: Annotated[bool, FREE] = False
    """evaluate the likeliest action, not a sampled one"""


PRESETS: Presets = {
    "paper": {},
    "fast": {
        "total_timesteps": 1_000_000,
        "precision": "auto",
        "center_frames": True,
        "network": "tiny",
        "hidden_size": 256,
        "layer_norm": True,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "anneal_lr": True,
        "anneal_fraction": 0.5,
    },
}

CONVOLUTIONS = {  # filters, kernel, stride
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "small": [(16, 8, 4), (32, 4, 2)],
    "thin": [(16, 4, 4), (32, 3, 2), (32, 4, 2)],  # images are padded until its strides leave no pixel over
    "tiny": [(32, 4, 4), (32, 3, 2), (64, 3, 2)],  # blind to the last 8 of 84 rows and columns
}


def init_orthogonal(part: nn.Module, gain: float) -> None:
    """Orthogonal weights, and biases of 0: random ones would drown out the signal from a ball of a few pixels."""
    for layer in part.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            nn.init.zeros_(layer.get_parameter("bias"))


class Trunk(nn.Module):
    """Convolutions over the image and a layer over the vector, whichever the task has, joined in `width` units."""

    def __init__(self, args: Args, task: Task, width: int, dense: type[Dense] = Dense) -> None:
        super().__init__()
        self.inputs = task.inputs(pad=args.network == "thin")
        self.precision = args.precision
        self.image, self.vector = nn.Sequential(), nn.Sequential()
        channels, rows, columns = self.inputs.image_shape
        for filters, kernel, stride in CONVOLUTIONS[args.network] if channels else []:
            self.image.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)])
            channels, rows, columns = filters, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
        units = min(args.hidden_size, 128) if self.inputs.vector_size else 0
        if units:
            self.vector.extend([nn.Linear(self.inputs.vector_size, units), nn.ReLU(inplace=True)])
        self.join = dense(channels * rows * columns + units, width)
        self.norm = nn.LayerNorm(width) if args.layer_norm else nn.Identity()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def encode(self, obs: Obs) -> Tensor:
        """The features of the image and of the vector, side by side."""
        with autocast(self.precision, self.join.weight.device):
            features = [self.image(self.inputs.image(obs)).flatten(1)] if self.image else []
            features += [self.vector(self.inputs.vector(obs))] if self.vector else []
        return torch.cat(features, dim=1)

    def hidden_layer(self, features: Tensor) -> Tensor:
        """The last hidden layer, (N, width)."""
        with autocast(self.precision, self.join.weight.device):
            hidden = self.join(features)
        return F.relu(self.norm(hidden.float()))

    def forward(self, obs: Obs) -> Tensor:
        return self.hidden_layer(self.encode(obs))


class NoisyDense(Dense):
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
        dense = NoisyDense if args.noisy else Dense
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

    def policy(self) -> tuple[Policy, str]:
        def play(obs: Obs, first: Tensor) -> Tensor:
            logits, _ = self(obs)
            return logits.argmax(dim=1) if self.eval_greedy else sample(logits)

        return play, "greedy" if self.eval_greedy else "sampled"


class Rollout(NamedTuple):
    """T steps of N environments. Logits are (T, N, A), and the rest (T, N)."""

    logits: Tensor
    values: Tensor
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    last_values: Tensor  # of the true last observation; read only where a game was truncated


class RewardScaler(nn.Module):
    """Divides rewards by the standard deviation of all discounted returns so far.

    No mean is subtracted: that would change which policy is best wherever the agent can end an episode.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gamma = args.gamma
        self.returns = torch.zeros(args.num_envs, dtype=torch.float64)
        self.moments: Tensor = nn.Buffer(torch.zeros(3, dtype=torch.float64))  # count, sum, sum of squares

    def forward(self, now: TimeStep) -> Tensor:
        self.returns = self.gamma * self.returns + now.reward
        self.moments += (self.returns.unsqueeze(1) ** torch.arange(3)).sum(dim=0)
        self.returns *= ~(now.terminated | now.truncated)
        mean, mean_square = self.moments[1:] / self.moments[0]
        variance = mean_square - mean**2
        if variance <= 1e-6 * mean_square:  # every return so far is the same
            return now.reward.sign()
        return now.reward / variance.sqrt().float()


class RMSProp(torch.optim.Optimizer):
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
        for weight in group["params"]:
            square = self.state[weight]["square"]
            square.mul_(group["alpha"]).addcmul_(weight.grad, weight.grad, value=1 - group["alpha"])
            weight.addcmul_(weight.grad, (square + group["eps"]).rsqrt_().mul_(-group["lr"]))


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def sample(logits: Tensor) -> Tensor:
    """A draw from softmax(logits) for each row: adding Gumbel noise makes the argmax one."""
    return (logits.detach() - torch.empty_like(logits).exponential_().log()).argmax(dim=1)


def gae(rollout: Rollout, bootstrap: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = delta_t + gamma lambda A_{t+1} within an episode, where delta_t = r_t + gamma V_{t+1} - V_t.

    bootstrap: (N,), the values after the last step. Returns (T, N), without gradient.
    """
    values = rollout.values.detach()
    next_values = torch.where(rollout.truncated, rollout.last_values, torch.cat([values[1:], bootstrap[None]]))
    advantages = rollout.rewards + gamma * next_values * ~rollout.terminated - values
    decay = gamma * lam * ~(rollout.terminated | rollout.truncated)
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def actor_critic_loss(args: Args, rollout: Rollout, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean of -A log pi(a) + vf_coef (R - V)^2 - ent_coef H(pi), where R = A + V. Also returns the metrics."""
    returns = advantages + rollout.values.detach()
    explained_variance = 1 - advantages.var(correction=0) / returns.var(correction=0).clamp(min=1e-8)
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    log_probs = F.log_softmax(rollout.logits, dim=-1)
    probs = log_probs.exp()

    policy_loss = -(advantages * log_probs.gather(-1, rollout.actions.unsqueeze(-1)).squeeze(-1)).mean()
    value_loss = F.mse_loss(rollout.values, returns)
    entropy = -(probs * log_probs).sum(dim=-1).mean()
    metrics = {
        "losses/policy_loss": policy_loss.detach(),
        "losses/value_loss": value_loss.detach(),
        "losses/entropy": entropy.detach(),
        "losses/explained_variance": explained_variance,
        "charts/max_action_prob": probs.detach().amax(dim=-1).mean(),
    }
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, metrics


def make_optimizer(args: Args, network: nn.Module) -> torch.optim.Optimizer:
    lr, decay, eps = args.learning_rate, args.optimizer_decay, args.optimizer_eps
    if args.optimizer == "adam":
        return torch.optim.Adam(network.parameters(), lr, (0.9, decay), eps, fused=True)
    return RMSProp(network.parameters(), lr, decay, eps)


def update(
    args: Args,
    network: ActorCritic,
    optimizer: torch.optim.Optimizer,
    seen: list[Any],
    outcomes: list[Tensor],
    next_obs: Obs,
    lr: float,
) -> dict[str, Tensor]:
    """One gradient step on a rollout. Returns the metrics.

    `seen` has each step's features, with their graph from acting, so only the dense layers run again. A CUDA graph
    cannot reach into that, and is given the observations instead.
    """
    features = [network.trunk.encode(obs) for obs in seen] if args.cudagraphs else seen
    rollout = Rollout(*network.heads(torch.stack(features)), *outcomes)
    with torch.no_grad():
        _, bootstrap = network(next_obs)
    loss, metrics = actor_critic_loss(args, rollout, gae(rollout, bootstrap, args.gamma, args.gae_lambda))

    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    grad_norm = clip_gradients(network.parameters(), args.max_grad_norm)
    optimizer.step()
    return {**metrics, "losses/grad_norm": grad_norm}


def train(args: Args) -> None:
    with Run(args) as run:
        network = run.prepare(ActorCritic(args, run.task))
        optimizer = make_optimizer(args, network)
        scaler = RewardScaler(args)
        run.start(network, optimizer=optimizer, scaler=scaler)  # what is saved, and restored on a resume
        learn = run.graphed(partial(update, args, network, optimizer), optimizer)  # recorded, with --cudagraphs

        noisy_layers = [layer for layer in network.modules() if isinstance(layer, NoisyDense)]
        envs = run.make_envs()
        now = envs.reset()  # the observations, and the reward and endings of the step that led to them
        while run.running():
            lr = learning_rate(args, run.step)
            for layer in noisy_layers:
                layer.resample()

            seen, steps = [], []
            for _ in range(args.num_steps):
                with torch.set_grad_enabled(not args.cudagraphs):
                    features = network.trunk.encode(now.obs)
                seen.append(now.obs if args.cudagraphs else features)
                with torch.no_grad():
                    logits, values = network.heads(features)
                    actions = sample(logits)
                    now = envs.step(actions)
                    last_values = network(now.last_obs)[1] if now.truncated.any() else values
                rewards = scaler(now) if args.norm_rewards else now.reward
                steps.append((actions, rewards, now.terminated, now.truncated, last_values))
                run.record(args.num_envs, now.games)

            outcomes = [upload(torch.stack(column), run.device) for column in zip(*steps, strict=True)]
            run.metrics.update({**learn(seen, outcomes, now.obs, lr), "charts/learning_rate": lr})
        run.finish()


if __name__ == "__main__":
    launch(train, Args, PRESETS, ActorCritic)
