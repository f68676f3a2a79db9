"""Proximal policy optimization (PPO) with a clipped objective and generalized advantage estimation.

    python ppo_atari.py --env-id BreakoutNoFrameskip-v4
    python ppo_atari.py --env-id PongNoFrameskip-v4 --preset fast

Schulman et al. 2017, Proximal policy optimization algorithms: arxiv.org/abs/1707.06347
Schulman et al. 2016, Generalized advantage estimation: arxiv.org/abs/1506.02438
Huang et al. 2022, CleanRL, whose flags, metrics and settings these are: arxiv.org/abs/2111.08819

Departures from the papers:
- As in OpenAI's code and CleanRL, the network has the Nature DQN's layers, a rollout gets 4 epochs, the clip range
  is not annealed, the value loss is clipped, and each minibatch's advantages are standardised.
- Truncated episodes are bootstrapped.
"""

import common.api  # isort: skip  (first, because it configures torch's threads)

import math
from collections.abc import Callable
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

from common import FREE, Flags, Obs, Run, Task, TimeStep, UsageError, device, quick
from common.flags import Fraction, Needs, Positive, Size, Weight


@dataclass
class Args(Flags):
    """A type such as Size or Fraction is an int or float with a range. FREE flags may change on a resume."""

    # Acting
    num_envs: Annotated[Size, Le(4096)] = 8
    """environments that act at once"""
    num_steps: Size = 128
    """steps of each environment in a rollout"""
    eval_greedy: Annotated[bool, FREE] = False
    """in evaluation, take the likeliest action, not a sampled one"""

    # Network
    network: Literal["nature", "small", "thin", "compact", "board", "impala"] = "nature"
    """IMPALA's ResNet, or one of the script's CONVOLUTIONS; unless it is given, images of up to 20 x 20 get board"""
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

    # Loss
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 0.95
    """lambda of generalized advantage estimation: 0 bootstraps after one step, 1 only at the end of the rollout"""
    clip_coef: Positive = 0.1
    """how far from 1 a probability ratio may move, and from its old estimate a value, before its loss is clipped"""
    clip_vloss: bool = True
    """clip the value loss too"""
    ent_coef: Weight = 0.01
    """the weight of the entropy bonus"""
    vf_coef: Weight = 0.5
    """the weight of the value loss, which is half the squared error"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    norm_rewards: bool = False
    """divide rewards by the running standard deviation of the discounted return"""

    # Optimization
    update_epochs: Size = 4
    """passes over each rollout"""
    num_minibatches: Size = 4
    """gradient steps in a pass; it must divide num_envs x num_steps"""
    target_kl: Positive | None = None
    """leave a rollout once a pass ends with an approximate KL divergence above this"""
    learning_rate: Positive = 2.5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """anneal the learning rate linearly to 0"""
    anneal_fraction: Annotated[Fraction, Gt(0), Needs("anneal_lr")] = 1.0
    """the last fraction of the run, over which the learning rate is annealed"""
    optimizer_eps: Positive = 1e-5
    """Adam's epsilon"""
    max_grad_norm: Annotated[float, Gt(0)] = 0.5
    """clip the gradient's norm to this; inf for no clipping"""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        return {"network": "board"} if task.is_board else {}


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "fast": {
        "total_timesteps": 800_000,
        "num_envs": 16,
        "num_steps": 32,
        "precision": "auto",
        "center_frames": True,
        "network": "compact",
        "hidden_size": 256,
        "layer_norm": True,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "ent_coef": 0.02,
        "update_epochs": 3,
        "learning_rate": 3e-4,
        "anneal_fraction": 0.5,
    },
}

CONVOLUTIONS = {  # filters, kernel, stride
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],  # Mnih et al. 2015
    "small": [(16, 8, 4), (32, 4, 2)],  # Mnih et al. 2016
    "thin": [(16, 4, 4), (32, 3, 2), (32, 4, 2)],
    "compact": [(32, 4, 4), (32, 3, 2), (64, 4, 2)],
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


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def make_encoder(args: Args, channels: int) -> nn.Module:
    """The layers over the image. Any others can take their place: the trunk measures what comes out."""
    layers = nn.Sequential()
    if args.network == "impala":  # Espeholt et al. 2018
        for filters in 16, 32, 32:
            layers.extend([nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)])
            layers.extend([Residual(filters), Residual(filters)])
            channels = filters
        return layers.append(nn.ReLU())
    for filters, kernel, stride in CONVOLUTIONS[args.network]:
        layers.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)])
        channels = filters
    return layers


class Trunk(nn.Module):
    """An encoder over the image and a layer over the vector, whichever the task has, joined in `width` units."""

    def __init__(self, args: Args, task: Task, width: int) -> None:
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
        self.join = quick.Linear(features, width)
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


class ActorCritic(nn.Module):
    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.eval_greedy = args.eval_greedy
        self.trunk = Trunk(args, task, args.hidden_size)
        self.actor = nn.Linear(args.hidden_size, task.num_actions)
        self.critic = nn.Linear(args.hidden_size, 1)
        for part, gain in (self.trunk, math.sqrt(2)), (self.actor, 0.01), (self.critic, 1.0):
            init_orthogonal(part, gain)

    def forward(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """Logits, (N, A), and values, (N,)."""
        hidden = self.trunk(obs)
        return self.actor(hidden), self.critic(hidden).squeeze(1)

    def policy(self) -> tuple[Callable[[TimeStep], Tensor], str]:
        """How the network acts in evaluation, and that in words for result.json."""

        def act(timestep: TimeStep) -> Tensor:
            logits, _ = self(timestep.obs)
            return logits.argmax(dim=1) if self.eval_greedy else sample(logits)

        return act, "greedy" if self.eval_greedy else "sampled"


class Rollout(NamedTuple):
    """T steps of N environments: each field is (T, N, ...). One step alone is a Rollout without the first axis."""

    obs: Obs
    actions: Tensor
    log_probs: Tensor  # of those actions
    values: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    final_values: Tensor  # of the true final observation; read only where an episode was truncated


class Batch(NamedTuple):
    """B steps, in any order. The log-probabilities and values are those of the network that acted."""

    obs: Obs
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor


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


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def sample(logits: Tensor) -> Tensor:
    """A draw from softmax(logits) for each row: adding Gumbel noise makes the argmax one."""
    return (logits.detach() - torch.empty_like(logits).exponential_().log()).argmax(dim=1)


@torch.no_grad()
def act(network: ActorCritic, obs: Obs) -> tuple[Tensor, Tensor, Tensor]:
    """Sampled actions, their log-probabilities, and the values. All are (N,)."""
    logits, values = network(obs)
    actions = sample(logits)
    return actions, F.log_softmax(logits, dim=1).gather(1, actions.unsqueeze(1)).squeeze(1), values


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


def clipped_loss(args: Args, logits: Tensor, values: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean of -min(r A, clip(r) A) + vf_coef (R - V)^2 / 2 - ent_coef H(pi). Also returns the metrics.

    r = pi(a) / pi_old(a), and R = A + V_old. logits: (B, A). values: (B,).
    """
    advantages, returns, clip = batch.advantages, batch.advantages + batch.values, args.clip_coef
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_probs = F.log_softmax(logits, dim=1)
    log_ratios = log_probs.gather(1, batch.actions.unsqueeze(1)).squeeze(1) - batch.log_probs
    ratios = log_ratios.exp()
    policy_loss = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()

    squares = (values - returns) ** 2
    if args.clip_vloss:  # a value gains nothing by moving further than `clip` towards its return
        squares = torch.maximum(squares, (batch.values + (values - batch.values).clamp(-clip, clip) - returns) ** 2)
    value_loss = squares.mean() / 2
    entropy = -(log_probs.exp() * log_probs).sum(dim=1).mean()

    with torch.no_grad():
        metrics = {
            "losses/policy_loss": policy_loss.detach(),
            "losses/value_loss": value_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/old_approx_kl": -log_ratios.mean(),
            "losses/approx_kl": (ratios - 1 - log_ratios).mean(),
            "losses/clipfrac": ((ratios - 1).abs() > clip).float().mean(),
        }
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, metrics


def update(
    args: Args, network: ActorCritic, optimizer: torch.optim.Optimizer, batch: Batch, lr: float
) -> dict[str, Tensor]:
    """One gradient step on a minibatch. Returns the metrics."""
    logits, values = network(batch.obs)
    loss, metrics = clipped_loss(args, logits, values, batch)

    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    grad_norm = quick.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    return {**metrics, "losses/grad_norm": grad_norm}


def run_epochs(args: Args, learn: Callable[..., dict[str, Tensor]], batch: Batch, lr: float) -> dict[str, Tensor]:
    """Pass over a rollout in shuffled minibatches. Returns the last one's metrics, and the clipped fraction of all."""
    history = []
    for _ in range(args.update_epochs):
        for rows in device.move(torch.randperm(len(batch.obs)), batch.obs.device).chunk(args.num_minibatches):
            history.append(learn(Batch._make(part[rows] for part in batch), lr))
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    return history[-1] | {"losses/clipfrac": torch.stack([metrics["losses/clipfrac"] for metrics in history]).mean()}


def check_sizes(args: Args, task: Task) -> None:
    steps = args.num_envs * args.num_steps
    rollout = f"a rollout of --num-envs {args.num_envs} x --num-steps {args.num_steps}"
    if steps % args.num_minibatches:
        raise UsageError(f"--num-minibatches {args.num_minibatches} does not divide {rollout}, or {steps} steps")
    if args.norm_adv and steps == args.num_minibatches:
        raise UsageError("a minibatch of one step cannot be standardised; lower --num-minibatches, or --no-norm-adv")
    # The steps and their stack are held at once, and then a minibatch of them as floats.
    device.place_buffer(steps, 3 * task.layout.frame_bytes * (args.frame_stack or 1), torch.device("cpu"), rollout)


def train(args: Args) -> dict[str, Any]:
    """Train, or resume the run in args.run_dir. Returns what result.json holds."""
    with Run(args, make_env) as run:
        args = run.args  # with every value in force
        check_sizes(args, run.task)
        network = run.prepare(ActorCritic(args, run.task))
        if run.nothing_to_train:  # a finished run, --eval-only or --dry-run
            return run.finish()
        optimizer = quick.Adam(network.parameters(), args.learning_rate, eps=args.optimizer_eps)
        scaler = RewardScaler(args)
        run.start(network, optimizer=optimizer, scaler=scaler)  # what is saved, and restored on a resume
        # On a CPU these are the functions themselves. They take tensors to a GPU and back, as CUDA graphs if asked.
        choose = run.graphed(partial(act, network))
        learn = run.graphed(partial(update, args, network, optimizer), optimizer)

        envs = run.make_envs()
        timestep = envs.reset()
        while run.running():  # which logs, evaluates and checkpoints when they are due
            lr = learning_rate(args, run.step)
            steps = []
            for _ in range(args.num_steps):
                obs = timestep.obs
                actions, log_probs, values = choose(obs)
                timestep = envs.step(actions)  # raw rewards, and Gymnasium's info
                final_values = torch.zeros(args.num_envs)
                if timestep.truncated.any():
                    final_values = choose(timestep.final_obs)[2]
                rewards, terminated = learning_signal(args, timestep)
                if args.norm_rewards:
                    rewards = scaler(rewards, terminated | timestep.truncated)
                outcome = rewards, terminated, timestep.truncated, final_values
                steps.append(Rollout(obs, actions, log_probs, values, *outcome))
                run.advance(args.num_envs, timestep.episodes)

            rollout = Rollout._make(map(torch.stack, zip(*steps, strict=True)))
            advantages = gae(rollout, rollout.values, choose(timestep.obs)[2], args.gamma, args.gae_lambda)
            parts = rollout.obs, rollout.actions, rollout.log_probs, rollout.values, advantages
            batch = device.move(Batch._make(part.flatten(0, 1) for part in parts), run.device)
            metrics = run_epochs(args, learn, batch, lr)
            explained = 1 - advantages.var(correction=0) / (advantages + rollout.values).var(correction=0)
            run.metrics.update({**metrics, "losses/explained_variance": explained, "charts/learning_rate": lr})
        return run.finish()


def load(run_dir: str | Path) -> ActorCritic:
    """The trained network of a run. It maps a batch of observations to logits and values."""
    return common.load_network(run_dir, Args, make_env, ActorCritic)


if __name__ == "__main__":
    common.launch(train, Args)
