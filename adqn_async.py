"""Asynchronous n-step Q-learning: worker processes update one shared network, with no lock and no replay.

    python adqn_async.py --env-id BreakoutNoFrameskip-v4
    python adqn_async.py --env-id PongNoFrameskip-v4 --preset fast --lstm

Mnih et al. 2016, Asynchronous methods for deep reinforcement learning, algorithm S2: arxiv.org/abs/1602.01783

Departures from the paper:
- Workers are processes, not threads, and a worker may have several environments, over which it averages its loss.
- A segment goes on into the next episode, so that a worker's environments stay in step. No return crosses the end.
- Each environment draws its final epsilon once for the whole run.
- The learning rate is 7e-4 for every game. The paper draws 50 for each, and reports the best runs.
- The first weights are orthogonal and RMSProp's epsilon is 0.001, where the paper gives neither. With torch's weights
  and the usual 0.1, learning on Breakout begins only after about 8M steps.
- The paper gives an LSTM to A3C alone.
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
from common.flags import FREE, BelowOne, Count, Few, Flags, Fraction, Limit, Needs, Positive, Presets, Share, Size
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
    target_network_frequency: Size = 10_000
    """steps, over all workers, between copies to the target network"""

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

    start_e: Fraction = 1.0
    """the chance of a random action at the start"""
    end_e: Fraction | None = None
    """the chance that it falls to; if None, each environment draws 0.1, 0.01 or 0.5"""
    exploration_starts: Count = 0
    """the step at which the fall begins"""
    exploration_fraction: Fraction = 0.1
    """the part of the run that the fall takes"""
    eval_epsilon: Annotated[Fraction, FREE] = 0.001
    """the chance of a random action in evaluation"""


PRESETS: Presets = {
    "paper": {},
    "fast": {
        "total_timesteps": 1_200_000,
        "num_workers": 2,
        "precision": "auto",
        "center_frames": True,
        "network": "tiny",
        "layer_norm": True,
        "orthogonal_init": False,
        "gamma": 0.98,
        "target_network_frequency": 1_000,
        "learning_rate": 3e-4,
        "anneal_fraction": 0.5,
        "optimizer_eps": 1e-6,
        "end_e": 0.02,
    },
}

FINAL_EPSILONS = {0.1: 0.4, 0.01: 0.3, 0.5: 0.3}  # each with the chance that an environment draws it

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


class QNetwork(nn.Module):
    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.eval_epsilon = args.eval_epsilon
        self.core = Core(args, task)
        self.actions = nn.Linear(args.hidden_size, task.num_actions)
        if args.orthogonal_init:
            init_orthogonal(self.core, math.sqrt(2))
            init_orthogonal(self.actions, 0.01)

    def forward(self, obs: Obs, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Q(s, a), as (N, A), and the memory after this observation."""
        hidden, memory = self.core(self.core.trunk.encode(obs), memory)
        return self.actions(hidden), memory

    def policy(self) -> tuple[Policy, str]:
        memory = self.core.initial_memory()

        def play(obs: Obs, first: Tensor) -> Tensor:
            nonlocal memory
            q, memory = self(obs, forget(memory, first))
            return epsilon_greedy(q, self.eval_epsilon)

        return play, f"epsilon-greedy {self.eval_epsilon}"


class Target(nn.Module):
    """The target network that all workers share, and the number of the period that it was copied in."""

    def __init__(self, network: QNetwork) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.period = nn.Buffer(torch.tensor(0))

    def refresh(self, source: QNetwork, period: int) -> None:
        """The first worker to see a new period makes the copy. If two see it at once, both do, which is harmless."""
        if period > self.period:
            self.period.fill_(period)
            copy_weights(source, self.network)


class Rollout(NamedTuple):
    """T steps of N environments, each field (T, N)."""

    q: Tensor  # of the action taken
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    next_values: Tensor  # the target's max Q after the step; read only after the last one, and where truncated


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


def linear_schedule(start: float, end: float, elapsed: float, duration: float) -> float:
    """`start` until `elapsed` is 0, `end` once it is `duration`, and a straight line between."""
    if elapsed <= 0:
        return start
    return end if elapsed >= duration else start + (end - start) * elapsed / duration


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def forget(memory: Tensor, first: Tensor) -> Tensor:
    """The memory, (N, M), wiped where a new game begins."""
    return memory * ~first.unsqueeze(1)


def final_epsilons(args: Args) -> Tensor:
    """One for each of the run's environments. They depend on the seed alone, so a resumed run has the same."""
    if args.end_e is not None:
        return torch.full((args.num_envs,), args.end_e)
    epsilons, chances = torch.tensor(list(FINAL_EPSILONS.items())).T
    return epsilons[chances.multinomial(args.num_envs, True, generator=torch.Generator().manual_seed(args.seed))]


def epsilon_greedy(q: Tensor, epsilon: Tensor | float) -> Tensor:
    """q: (N, A). epsilon: one for all, or (N,)."""
    return torch.where(torch.rand(len(q)) < epsilon, torch.randint(q.shape[1], (len(q),)), q.argmax(dim=1))


def n_step_returns(rollout: Rollout, gamma: float) -> Tensor:
    """The longest return that each step has, (T, N): R_t = r_t + gamma R_{t+1}, back from where it must bootstrap."""
    returns, following = torch.empty_like(rollout.rewards), rollout.next_values[-1]
    for t in reversed(range(len(returns))):
        following = torch.where(rollout.truncated[t], rollout.next_values[t], following)
        following = returns[t] = rollout.rewards[t] + gamma * following * ~rollout.terminated[t]
    return returns


@torch.no_grad()
def copy_weights(source: nn.Module, destination: nn.Module) -> None:
    for old, new in zip(destination.parameters(), source.parameters(), strict=True):
        old.copy_(new)


def work(args: Args, worker: Worker, shared: QNetwork, target: Target, optimizer: SharedRMSProp) -> None:
    """What each worker does, in its own process."""
    fall_steps = args.exploration_fraction * args.total_timesteps
    end_e = final_epsilons(args)[worker.env_ids]
    local = copy.deepcopy(shared)
    now = worker.envs.reset()  # the observations, and the reward and endings of the step that led to them
    memory = target_memory = local.core.initial_memory()
    while worker.running():
        lr = learning_rate(args, worker.step)
        fallen = linear_schedule(0.0, 1.0, worker.step - args.exploration_starts, fall_steps)
        epsilon = args.start_e + fallen * (end_e - args.start_e)
        copy_weights(shared, local)
        first_memory = memory  # backpropagation stops here

        steps = []
        for t in range(1, args.num_steps + 1):
            features, first = local.core.trunk.encode(now.obs), now.first  # the update reuses the convolutions' graph
            with torch.no_grad():
                hidden, memory = local.core(features, memory)
                actions = epsilon_greedy(local.actions(hidden), epsilon)
            if args.lstm:  # the target follows the game with a memory of its own
                _, target_memory = target.network(now.obs, target_memory)
            now = worker.envs.step(actions)
            next_values = torch.zeros(len(actions))
            if t == args.num_steps or now.truncated.any():
                next_values = target.network(now.last_obs, target_memory)[0].amax(dim=1)
            memory, target_memory = forget(memory, now.first), forget(target_memory, now.first)
            steps.append((features, first, actions, now.reward, now.terminated, now.truncated, next_values))
            worker.record(len(actions), now.games)

        features, first, actions, *outcomes = map(torch.stack, zip(*steps, strict=True))
        q = local.actions(local.core.unroll(features, first, first_memory))
        rollout = Rollout(q.gather(2, actions.unsqueeze(2)).squeeze(2), *outcomes)
        loss = F.mse_loss(rollout.q, n_step_returns(rollout, args.gamma))

        local.zero_grad()
        (args.num_steps * loss).backward()  # summed over time, averaged over environments
        grad_norm = clip_gradients(local.parameters(), args.max_grad_norm)
        optimizer.step(shared, local, lr)
        target.refresh(shared, worker.step // args.target_network_frequency)
        worker.metrics = {
            "losses/td_loss": loss.detach(),
            "losses/q_values": rollout.q.detach().mean(),
            "losses/grad_norm": grad_norm,
            "charts/epsilon": epsilon.mean(),
            "charts/learning_rate": lr,
        }


def train(args: Args) -> None:
    with Run(args, cpu_only=True) as run:
        workers = Workers(run, args.num_workers)
        network = run.prepare(QNetwork(args, run.task))
        target = Target(network)
        optimizer = SharedRMSProp(args, network)
        share(network, target, optimizer)
        run.start(network, target=target, optimizer=optimizer, workers=workers)  # saved, and restored on a resume
        workers.train(work, network, target, optimizer)
        run.finish()


if __name__ == "__main__":
    launch(train, Args, PRESETS, QNetwork, cpu_only=True)
