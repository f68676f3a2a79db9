"""Asynchronous advantage actor-critic (A3C): worker processes update one shared network, with no lock.

    python a3c_async.py --env-id BreakoutNoFrameskip-v4
    python a3c_async.py --env-id PongNoFrameskip-v4 --preset fast --lstm

Mnih et al. 2016, Asynchronous methods for deep reinforcement learning: arxiv.org/abs/1602.01783
Schulman et al. 2016, Generalized advantage estimation, for --gae-lambda below 1: arxiv.org/abs/1506.02438

Departures from the paper:
- Workers are processes, not threads, and a worker may have several environments, over which it averages its loss.
- A rollout goes on into the next episode, so that a worker's environments stay in step. No return crosses the end.
- The learning rate is 7e-4 for every game. The paper draws 50 for each, and reports the best runs.
- The initialisation is orthogonal and RMSProp's epsilon is 0.001, where the paper gives neither. The usual 0.1 is far
  above the averages of squared gradients, which makes RMSProp a slow SGD.
- Truncated episodes are bootstrapped.
"""

import common.api  # isort: skip  (first, because it configures torch's threads)

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from annotated_types import Gt, Le
from gymnasium.wrappers import AtariPreprocessing, RepeatAction
from torch import Tensor, nn

from common import FREE, Flags, Obs, Run, Task, TimeStep, Worker, Workers, device, quick
from common.flags import BelowOne, Fraction, Needs, Positive, Size, Weight


@dataclass
class Args(Flags):
    """A type such as Size or Fraction is an int or float with a range. FREE flags may change on a resume."""

    # Acting
    num_workers: Annotated[Size, Le(4096)] = 16
    """processes that learn at once, each on one thread"""
    num_envs: Annotated[Size, Le(4096)] = 16
    """environments in all, split among the workers"""
    num_steps: Size = 5
    """steps of each environment in a rollout"""
    eval_greedy: Annotated[bool, FREE] = False
    """in evaluation, take the likeliest action, not a sampled one"""

    # Network
    network: Literal["nature", "small", "thin", "compact", "tiny", "board"] = "small"
    """the convolutions, from the script's CONVOLUTIONS; unless it is given, images of up to 20 x 20 get board"""
    hidden_size: Annotated[Size, Le(4096)] = 256
    """units in the last hidden layer"""
    layer_norm: bool = False
    """apply layer normalisation to the last hidden layer"""
    center_frames: bool = False
    """subtract the mean image of random play from the network's input, and scale it up fourfold"""
    pad_frames: bool = True
    """pad images with zeros, so that the strides of the convolutions leave no pixel unseen"""
    scale_inputs: bool = True
    """rescale inputs that random play shows to be far from a scale of 1; Atari screens never are"""
    orthogonal_init: bool = True
    """initialise with orthogonal weights and biases of 0, in place of torch's defaults"""
    lstm: bool = False
    """add an LSTM of --hidden-size cells after the last hidden layer"""

    # Loss
    gamma: Fraction = 0.99
    """the discount factor"""
    gae_lambda: Fraction = 1.0
    """lambda of generalized advantage estimation: 0 bootstraps after one step, 1 only at the end of the rollout"""
    ent_coef: Weight = 0.01
    """the weight of the entropy bonus"""
    anneal_entropy: bool = False
    """anneal --ent-coef linearly to 0 over the whole run"""
    vf_coef: Weight = 0.25
    """the weight of the value loss"""
    norm_adv: bool = False
    """standardise the advantages of each rollout"""

    # Optimization
    learning_rate: Positive = 7e-4
    """RMSProp's learning rate"""
    anneal_lr: bool = True
    """anneal the learning rate linearly to 0"""
    anneal_fraction: Annotated[Fraction, Gt(0), Needs("anneal_lr")] = 1.0
    """the last fraction of the run, over which the learning rate is annealed"""
    optimizer_eps: Positive = 1e-3
    """RMSProp's epsilon, inside the root"""
    optimizer_decay: BelowOne = 0.99
    """the decay of the average of squared gradients: RMSProp's alpha"""
    max_grad_norm: Annotated[float, Gt(0)] = 40.0
    """clip the gradient's norm to this; inf for no clipping"""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        return {"network": "board"} if task.is_board else {}


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "fast": {
        "total_timesteps": 1_000_000,
        "num_workers": 2,
        "precision": "auto",
        "center_frames": True,
        "network": "compact",
        "layer_norm": True,
        "orthogonal_init": False,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "learning_rate": 5e-4,
        "anneal_fraction": 0.5,
        "optimizer_eps": 1e-6,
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


class Core(nn.Module):
    """The trunk, and with --lstm an LSTM after it. lstm_state is its h and c side by side; without one it is empty."""

    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.trunk = Trunk(args, task, args.hidden_size)
        self.lstm = nn.LSTMCell(args.hidden_size, args.hidden_size) if args.lstm else None

    def initial_state(self) -> Tensor:
        """Zeros, (1, M), which broadcast over any number of environments."""
        return self.trunk.join.weight.new_zeros(1, 2 * self.lstm.hidden_size if self.lstm else 0)

    def lstm_step(self, hidden: Tensor, lstm_state: Tensor) -> tuple[Tensor, Tensor]:
        if self.lstm:
            hidden, cell = self.lstm(hidden, lstm_state.expand(len(hidden), -1).chunk(2, dim=1))
            lstm_state = torch.cat([hidden, cell], dim=1)
        return hidden, lstm_state

    def forward(self, features: Tensor, lstm_state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One step on from the trunk's features: the last hidden layer, (N, H), and the new state."""
        return self.lstm_step(
            self.trunk.hidden_layer(features), self.initial_state() if lstm_state is None else lstm_state
        )

    def unroll(self, features: Tensor, episode_start: Tensor, lstm_state: Tensor) -> Tensor:
        """A rollout again, from the state that it began with: (T, N, H).

        The dense layer takes all steps at once, so its large gradient is computed once and not T times.
        """
        steps, outputs = self.trunk.hidden_layer(features.flatten(0, 1)).chunk(len(features)), []
        for hidden, starts in zip(steps, episode_start, strict=True):
            hidden, lstm_state = self.lstm_step(hidden, reset_state(lstm_state, starts))
            outputs.append(hidden)
        return torch.stack(outputs)


class ActorCritic(nn.Module):
    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.eval_greedy = args.eval_greedy
        self.core = Core(args, task)
        self.actor = nn.Linear(args.hidden_size, task.num_actions)
        self.critic = nn.Linear(args.hidden_size, 1)
        if args.orthogonal_init:
            for part, gain in (self.core, math.sqrt(2)), (self.actor, 0.01), (self.critic, 1.0):
                init_orthogonal(part, gain)

    def forward(self, obs: Obs, lstm_state: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, (N, A); values, (N,); and the LSTM's state after this observation."""
        hidden, lstm_state = self.core(self.core.trunk.encode(obs), lstm_state)
        return self.actor(hidden), self.critic(hidden).squeeze(1), lstm_state

    def policy(self) -> tuple[Callable[[TimeStep], Tensor], str]:
        """How the network acts in evaluation, and that in words for result.json."""
        lstm_state = self.core.initial_state()

        def act(timestep: TimeStep) -> Tensor:
            nonlocal lstm_state
            logits, _, lstm_state = self(timestep.obs, reset_state(lstm_state, timestep.episode_start))
            return logits.argmax(dim=1) if self.eval_greedy else sample(logits)

        return act, "greedy" if self.eval_greedy else "sampled"


class Rollout(NamedTuple):
    """T steps of N environments: each field is (T, N, ...). One step alone is a Rollout without the first axis."""

    obs: Obs
    features: Tensor  # the trunk's, from acting
    episode_start: Tensor  # whether obs is the first of an episode
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    final_values: Tensor  # of the true final observation; read only where an episode was truncated


class SharedRMSProp(nn.Module):
    """v = alpha v + (1 - alpha) g^2; w -= lr g / sqrt(v + eps). All workers write the same v and w, with no lock."""

    def __init__(self, args: Args, network: nn.Module) -> None:
        super().__init__()
        self.alpha, self.eps = args.optimizer_decay, args.optimizer_eps
        self.squares = nn.ParameterList(torch.zeros_like(weight) for weight in network.parameters())

    @torch.no_grad()
    def step(self, shared: nn.Module, local: nn.Module, lr: float) -> None:
        """Apply the gradients of `local` to `shared`."""
        for weight, own, square in zip(shared.parameters(), local.parameters(), self.squares, strict=True):
            if own.grad is not None:
                square.mul_(self.alpha).addcmul_(own.grad, own.grad, value=1 - self.alpha)
                weight.addcdiv_(own.grad, (square + self.eps).sqrt_(), value=-lr)


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def entropy_weight(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the whole run."""
    return args.ent_coef * (max(0.0, 1 - step / args.total_timesteps) if args.anneal_entropy else 1.0)


def reset_state(lstm_state: Tensor, episode_start: Tensor) -> Tensor:
    """The state, (N, M), with zeros where a new episode begins."""
    return lstm_state * ~episode_start.unsqueeze(1)


def sample(logits: Tensor) -> Tensor:
    """A draw from softmax(logits) for each row: adding Gumbel noise makes the argmax one."""
    return (logits.detach() - torch.empty_like(logits).exponential_().log()).argmax(dim=1)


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


@torch.no_grad()
def copy_tensors(sources: Iterable[Tensor], destinations: Iterable[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def worker_loop(args: Args, worker: Worker, shared: ActorCritic, optimizer: SharedRMSProp) -> None:
    """What each worker does, in its own process."""
    local = copy.deepcopy(shared)
    weights, shared_weights = list(local.parameters()), list(shared.parameters())
    buffers, shared_buffers = list(local.buffers()), list(shared.buffers())  # such as BatchNorm's statistics
    timestep, lstm_state = worker.envs.reset(), local.core.initial_state()
    while worker.running():
        lr, ent_coef = learning_rate(args, worker.step), entropy_weight(args, worker.step)
        copy_tensors(shared_weights, weights)
        initial_state = lstm_state  # backpropagation stops here

        steps = []
        for _ in range(args.num_steps):
            obs, episode_start = timestep.obs, timestep.episode_start
            with torch.set_grad_enabled(len(obs) > 1):  # for one environment, a second pass over the rollout is quicker
                features = local.core.trunk.encode(obs)
            with torch.no_grad():
                hidden, lstm_state = local.core(features, lstm_state)
                actions = sample(local.actor(hidden))
                timestep = worker.envs.step(actions)  # raw rewards, and Gymnasium's info
                truncated = timestep.truncated
                final_values = local(timestep.final_obs, lstm_state)[1] if truncated.any() else torch.zeros(len(obs))
            lstm_state = reset_state(lstm_state, timestep.episode_start)
            rewards, terminated = learning_signal(args, timestep)
            steps.append(Rollout(obs, features, episode_start, actions, rewards, terminated, truncated, final_values))
            worker.advance(len(obs), timestep.episodes)

        rollout = Rollout._make(map(torch.stack, zip(*steps, strict=True)))
        features = rollout.features  # REUSED from acting, with their graph; to take a second step, always encode afresh
        if not features.requires_grad:
            features = local.core.trunk.encode(rollout.obs.flatten(0, 1)).view_as(features)
        hidden = local.core.unroll(features, rollout.episode_start, initial_state)
        logits, values = local.actor(hidden), local.critic(hidden).squeeze(2)
        with torch.no_grad():
            _, bootstrap, _ = local(timestep.obs, lstm_state)
            advantages = gae(rollout, values, bootstrap, args.gamma, args.gae_lambda)
        loss, metrics = actor_critic_loss(args, logits, values, rollout.actions, advantages, ent_coef)

        local.zero_grad()
        (args.num_steps * loss).backward()  # summed over time, averaged over environments
        grad_norm = quick.clip_grad_norm_(weights, args.max_grad_norm)
        optimizer.step(shared, local, lr)
        copy_tensors(buffers, shared_buffers)
        worker.metrics = {**metrics, "losses/grad_norm": grad_norm, "charts/learning_rate": lr}


def train(args: Args) -> dict[str, Any]:
    """Train, or resume the run in args.run_dir. Returns what result.json holds."""
    with Run(args, make_env, cpu_only=True) as run:
        args = run.args  # with every value in force
        workers = Workers(run, args.num_workers)
        network = run.prepare(ActorCritic(args, run.task))
        if run.nothing_to_train:  # a finished run, --eval-only or --dry-run
            return run.finish()
        optimizer = SharedRMSProp(args, network)
        workers.share(network, optimizer)
        run.start(network, optimizer=optimizer, workers=workers)  # saved, and restored on a resume
        workers.train(worker_loop, network, optimizer)
        return run.finish()


def load(run_dir: str | Path) -> ActorCritic:
    """The trained network of a run. It maps observations and an LSTM's state to logits, values and the next."""
    return common.load_network(run_dir, Args, make_env, ActorCritic)


if __name__ == "__main__":
    common.launch(train, Args)
