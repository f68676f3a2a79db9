"""Asynchronous advantage actor-critic (A3C): worker processes update one shared network, with no lock.

    python a3c_async.py --env-id BreakoutNoFrameskip-v4
    python a3c_async.py --env-id PongNoFrameskip-v4 --preset fast --lstm

Mnih et al. 2016, Asynchronous methods for deep reinforcement learning: arxiv.org/abs/1602.01783
Schulman et al. 2016, Generalized advantage estimation, for --gae-lambda below 1: arxiv.org/abs/1506.02438

Departures from the paper:
- Workers are processes, not threads, and a worker may have several environments, over which it averages its loss.
- A segment goes on into the next episode, so that a worker's environments stay in step. No return crosses the end.
- The learning rate is 7e-4 for every game. The paper draws 50 for each, and reports the best runs.
- The first weights are orthogonal and RMSProp's epsilon is 0.001, where the paper gives neither. With torch's weights
  and the usual 0.1, learning on Breakout begins only after about 8M steps.
- A time limit is no ending: returns bootstrap through it.
"""

import common  # noqa: F401  # isort: skip  (first, because it configures torch's threads)

import copy
import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.device import Dense, autocast, clip_gradients
from common.evaluate import Policy
from common.flags import FREE, BelowOne, Few, Flags, Fraction, Limit, Needs, Positive, Presets, Share, Size, Weight
from common.launch import launch
from common.observations import Obs
from common.run import Run
from common.task import Task
from common.workers import Worker, Workers, share


@dataclass
class Args(Flags):
    # A type such as Few or Fraction is an int or float with a range. FREE flags may change when a run is resumed.
    num_workers: Few = 16
    """processes that learn at once, each on one thread"""
    num_envs: Few = 16
    """environments in all, split among the workers"""
    num_steps: Size = 5
    """steps of each environment for each update"""
    network: Literal["nature", "small", "thin", "tiny"] = "small"
    """the convolutions: those of Mnih et al. 2015, of Mnih et al. 2016, or one of two quick sets"""
    hidden_size: Few = 256
    """units in the last hidden layer"""
    layer_norm: bool = False
    """normalise the last hidden layer"""
    orthogonal_init: bool = True
    """start from orthogonal weights and biases of 0, in place of torch's defaults"""
    lstm: bool = False
    """add an LSTM of as many cells after it"""

    gamma: Fraction = 0.99
    """the discount"""
    gae_lambda: Fraction = 1.0
    """0 bootstraps after one step, 1 only at the end of the segment"""
    ent_coef: Weight = 0.01
    """the weight of the entropy bonus"""
    vf_coef: Weight = 0.25
    """the weight of the squared error of the value"""
    norm_adv: bool = False
    """standardise the advantages of each rollout"""

    learning_rate: Positive = 7e-4
    """RMSProp's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    anneal_fraction: Annotated[Share, Needs("anneal_lr")] = 1.0
    """the last part of the run, over which it falls"""
    optimizer_eps: Positive = 1e-3
    """RMSProp's epsilon, inside the root"""
    optimizer_decay: BelowOne = 0.99
    """of the average of squared gradients: RMSProp's alpha"""
    max_grad_norm: Limit = 40.0
    """longer gradients are scaled down to this"""
    eval_greedy: Annotated[bool, FREE] = False
    """evaluate the likeliest action, not a sampled one"""


PRESETS: Presets = {
    "paper": {},
    "fast": {
        "total_timesteps": 1_000_000,
        "num_workers": 2,
        "precision": "auto",
        "center_frames": True,
        "network": "tiny",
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


class Core(nn.Module):
    """The trunk, and with --lstm an LSTM after it. Memory is its two states side by side; without one it is empty."""

    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.trunk = Trunk(args, task, args.hidden_size)
        self.lstm = nn.LSTMCell(args.hidden_size, args.hidden_size) if args.lstm else None

    def initial_memory(self) -> Tensor:
        """Zeros, (1, M), which broadcast over any number of environments."""
        return self.trunk.join.weight.new_zeros(1, 2 * self.lstm.hidden_size if self.lstm else 0)

    def lstm_step(self, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self.lstm:
            hidden, cell = self.lstm(hidden, memory.expand(len(hidden), -1).chunk(2, dim=1))
            memory = torch.cat([hidden, cell], dim=1)
        return hidden, memory

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step on from the trunk's features: the last hidden layer, (N, H), and the new memory."""
        return self.lstm_step(self.trunk.hidden_layer(features), memory)

    def unroll(self, features: Tensor, first: Tensor, memory: Tensor) -> Tensor:
        """A segment again, from the memory that it began with: (T, N, H).

        The dense layer takes all steps at once, so its large gradient is computed once and not T times.
        """
        steps, outputs = self.trunk.hidden_layer(features.flatten(0, 1)).chunk(len(first)), []
        for hidden, new_game in zip(steps, first, strict=True):
            hidden, memory = self.lstm_step(hidden, forget(memory, new_game))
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

    def forward(self, obs: Obs, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, (N, A); values, (N,); and the memory after this observation."""
        hidden, memory = self.core(self.core.trunk.encode(obs), memory)
        return self.actor(hidden), self.critic(hidden).squeeze(1), memory

    def policy(self) -> tuple[Policy, str]:
        memory = self.core.initial_memory()

        def play(obs: Obs, first: Tensor) -> Tensor:
            nonlocal memory
            logits, _, memory = self(obs, forget(memory, first))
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
            assert own.grad is not None
            square.mul_(self.alpha).addcmul_(own.grad, own.grad, value=1 - self.alpha)
            weight.addcdiv_(own.grad, (square + self.eps).sqrt_(), value=-lr)


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def forget(memory: Tensor, first: Tensor) -> Tensor:
    """The memory, (N, M), wiped where a new game begins."""
    return memory * ~first.unsqueeze(1)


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


@torch.no_grad()
def copy_weights(source: nn.Module, destination: nn.Module) -> None:
    for old, new in zip(destination.parameters(), source.parameters(), strict=True):
        old.copy_(new)


def work(args: Args, worker: Worker, shared: ActorCritic, optimizer: SharedRMSProp) -> None:
    """What each worker does, in its own process."""
    local = copy.deepcopy(shared)
    now = worker.envs.reset()  # the observations, and the reward and endings of the step that led to them
    memory = local.core.initial_memory()
    while worker.running():
        lr = learning_rate(args, worker.step)
        copy_weights(shared, local)
        first_memory = memory  # backpropagation stops here

        steps = []
        for _ in range(args.num_steps):
            features, first = local.core.trunk.encode(now.obs), now.first  # the update reuses the convolutions' graph
            with torch.no_grad():
                hidden, memory = local.core(features, memory)
                actions = sample(local.actor(hidden))
                now = worker.envs.step(actions)
                last_values = local(now.last_obs, memory)[1] if now.truncated.any() else torch.zeros(len(actions))
            memory = forget(memory, now.first)
            steps.append((features, first, actions, now.reward, now.terminated, now.truncated, last_values))
            worker.record(len(actions), now.games)

        features, first, *outcomes = map(torch.stack, zip(*steps, strict=True))
        hidden = local.core.unroll(features, first, first_memory)
        rollout = Rollout(local.actor(hidden), local.critic(hidden).squeeze(2), *outcomes)
        with torch.no_grad():
            _, bootstrap, _ = local(now.obs, memory)
        loss, metrics = actor_critic_loss(args, rollout, gae(rollout, bootstrap, args.gamma, args.gae_lambda))

        local.zero_grad()
        (args.num_steps * loss).backward()  # summed over time, averaged over environments
        grad_norm = clip_gradients(local.parameters(), args.max_grad_norm)
        optimizer.step(shared, local, lr)
        worker.metrics = {**metrics, "losses/grad_norm": grad_norm, "charts/learning_rate": lr}


def train(args: Args) -> None:
    with Run(args, cpu_only=True) as run:
        workers = Workers(run, args.num_workers)
        network = run.prepare(ActorCritic(args, run.task))
        optimizer = SharedRMSProp(args, network)
        share(network, optimizer)
        run.start(network, optimizer=optimizer, workers=workers)  # saved, and restored on a resume
        workers.train(work, network, optimizer)
        run.finish()


if __name__ == "__main__":
    launch(train, Args, PRESETS, ActorCritic, cpu_only=True)
