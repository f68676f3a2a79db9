"""Rainbow: distributional values, noisy layers, dueling, double Q-learning, n-step returns and prioritized replay.

    python rainbow_atari.py --env-id BreakoutNoFrameskip-v4
    python rainbow_atari.py --no-noisy --no-dueling --no-double-q   # the three parts that Dopamine's has

Hessel et al. 2018, Rainbow, which cites each part: arxiv.org/abs/1710.02298
Bellemare et al. 2017, A distributional perspective on reinforcement learning: arxiv.org/abs/1707.06887
Fortunato et al. 2018, Noisy networks for exploration: arxiv.org/abs/1706.10295

Departures from the papers:
- Four environments act at once, under the same noise. There is still one update for every four steps.
- Evaluation uses the mean weights, without noise. With --no-noisy, epsilon follows Dopamine's schedule.
- Importance weights are divided by the batch's largest, not the buffer's.
- The gradient that the two streams send into the convolutions is not scaled by 1/sqrt(2).
- Truncated episodes are bootstrapped.
"""

import common.api  # isort: skip  (first, because it configures torch's threads)

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from annotated_types import Ge, Gt, Le
from gymnasium.wrappers import AtariPreprocessing, RepeatAction
from torch import Tensor, nn

from common import FREE, Flags, Obs, Run, Task, TimeStep, UsageError, device, quick
from common.flags import Count, Finite, Fraction, Needs, Positive, Size


@dataclass
class Args(Flags):
    """A type such as Size or Fraction is an int or float with a range. FREE flags may change on a resume."""

    # Network
    network: Literal["nature", "small", "thin", "compact", "board", "impala"] = "nature"
    """IMPALA's ResNet, or one of the script's CONVOLUTIONS; unless it is given, images of up to 20 x 20 get board"""
    hidden_size: Annotated[Size, Le(4096)] = 512
    """units in the last hidden layer, for each stream"""
    layer_norm: bool = False
    """apply layer normalisation to the last hidden layer"""
    center_frames: bool = False
    """subtract the mean image of random play from the network's input, and scale it up fourfold"""
    pad_frames: bool = True
    """pad images with zeros, so that the strides of the convolutions leave no pixel unseen"""
    scale_inputs: bool = True
    """rescale inputs that random play shows to be far from a scale of 1; Atari screens never are"""
    orthogonal_init: bool = False
    """initialise with orthogonal weights and biases of 0, in place of torch's defaults"""
    dueling: bool = True
    """learn a state's value and its actions' advantages in two streams"""
    noisy: bool = True
    """explore with noisy layers, as the last hidden layer and the heads; without them, epsilon-greedily"""
    noisy_sigma: Annotated[Positive, Needs("noisy")] = 0.5
    """the noise's scale at the start, times the root of a layer's inputs"""

    # Distribution
    distributional: bool = True
    """learn the distribution of each return; without it, their means, by the Huber loss"""
    num_atoms: Annotated[int, Ge(2), Le(1024), Needs("distributional")] = 51
    """evenly spaced returns that the distribution is over"""
    v_min: Annotated[Finite, Needs("distributional")] = -10.0
    """the lowest atom; unless it is given, -1 / (1 - gamma) where rewards are not clipped"""
    v_max: Annotated[Finite, Needs("distributional")] = 10.0
    """the highest atom; unless it is given, 1 / (1 - gamma) where rewards are not clipped"""

    # Targets
    gamma: Fraction = 0.99
    """the discount factor"""
    n_step: Size = 3
    """rewards in an n-step return before it bootstraps"""
    double_q: bool = True
    """the online network picks the next action, and the target network values it"""
    target_network_frequency: Size = 8_000
    """steps between updates of the target network"""
    tau: Annotated[Fraction, Gt(0)] = 1.0
    """how far an update moves the target network towards the online one; 1 copies it"""

    # Optimization
    learning_rate: Positive = 6.25e-5
    """Adam's learning rate"""
    anneal_lr: bool = False
    """anneal the learning rate linearly to 0"""
    anneal_fraction: Annotated[Fraction, Gt(0), Needs("anneal_lr")] = 1.0
    """the last fraction of the run, over which the learning rate is annealed"""
    adam_eps: Positive = 1.5e-4
    """Adam's epsilon"""
    max_grad_norm: Annotated[float, Gt(0)] = 10.0
    """clip the gradient's norm to this; inf for no clipping"""
    batch_size: Annotated[Size, Le(4096)] = 32
    """transitions in an update"""
    train_frequency: Size = 4
    """steps, over all environments, for each update"""
    learning_starts: Count = 20_000
    """steps of warm-up before the first update"""

    # Replay
    buffer_size: Annotated[Size, Le(2**31 - 1)] = 1_000_000
    """frames in the replay buffer; nearly every one starts a transition"""
    prioritized_replay_alpha: Fraction = 0.5
    """the exponent of priorities; 0 samples uniformly"""
    prioritized_replay_beta: Fraction = 0.4
    """the exponent of importance weights at the start; it rises to 1"""
    prioritized_replay_eps: Positive = 1e-6
    """added to each KL loss or absolute TD error, so that no priority is 0"""
    checkpoint_replay: Annotated[bool, FREE] = True
    """save the replay buffer with each checkpoint; without it, a resumed run warms up again"""

    # Exploration
    num_envs: Annotated[Size, Le(4096)] = 4
    """environments that act at once; the number of steps for each update stays the same"""
    start_e: Fraction = 1.0
    """initial epsilon of epsilon-greedy exploration, which holds through the warm-up; unless it is given, 0 if noisy"""
    end_e: Fraction = 0.01
    """final epsilon of epsilon-greedy exploration; unless it is given, 0 if noisy"""
    exploration_fraction: Fraction = 0.025
    """the fraction of the run over which epsilon decays"""
    eval_epsilon: Annotated[Fraction, FREE] = 0.001
    """epsilon of the epsilon-greedy policy in evaluation"""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        values: dict[str, Any] = {"network": "board"} if task.is_board else {}
        if self.noisy:
            values |= {"start_e": 0.0, "end_e": 0.0}
        if self.distributional and not self.clip_rewards:
            horizon = round(1 / max(1 - self.gamma, 1e-3), 6)
            values |= {"v_min": -horizon, "v_max": horizon}
        return values


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "fast": {
        "total_timesteps": 360_000,
        "num_envs": 16,
        "precision": "auto",
        "spare_cores": 1,
        "center_frames": True,
        "network": "thin",
        "hidden_size": 256,
        "layer_norm": True,
        "orthogonal_init": True,
        "gamma": 0.98,
        "double_q": False,
        "target_network_frequency": 2_000,
        "learning_rate": 1e-3,
        "anneal_lr": True,
        "anneal_fraction": 0.5,
        "adam_eps": 1e-5,
        "batch_size": 64,
        "train_frequency": 16,
        "learning_starts": 5_000,
        "buffer_size": 100_000,
        "exploration_fraction": 0.125,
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

    def __init__(self, args: Args, task: Task, width: int, dense: Callable[[int, int], nn.Linear]) -> None:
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

    Each pass draws new noise, which its whole batch shares. In evaluation there is none.
    """

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / math.sqrt(inputs)))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        normal = torch.randn(self.in_features + self.out_features, device=x.device)
        noise_in, noise_out = (normal.sign() * normal.abs().sqrt()).split([self.in_features, self.out_features])
        return super().forward(x) + quick.linear(x * noise_in, self.weight_sigma, self.bias_sigma) * noise_out


class QNetwork(nn.Module):
    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        if args.v_min >= args.v_max:
            raise UsageError(f"--v-min {args.v_min} must be below --v-max {args.v_max}")
        self.num_actions, self.eval_epsilon = task.num_actions, args.eval_epsilon
        self.num_atoms = args.num_atoms if args.distributional else 1
        self.atoms: Tensor = nn.Buffer(torch.linspace(args.v_min, args.v_max, self.num_atoms))
        dense: Any = partial(NoisyDense, sigma=args.noisy_sigma) if args.noisy else quick.Linear
        self.trunk = Trunk(args, task, args.hidden_size * (2 if args.dueling else 1), dense)
        self.value = dense(args.hidden_size, self.num_atoms) if args.dueling else None
        self.actions = dense(args.hidden_size, task.num_actions * self.num_atoms)
        if args.orthogonal_init:
            for part in self.children():
                init_orthogonal(part, math.sqrt(2) if part is self.trunk else 0.01)

    def logits(self, obs: Obs) -> Tensor:
        """(N, A, K), over the K atoms. With dueling streams each is V(s) + A(s, a) - mean_a A(s, a).

        With --no-distributional, K is 1 and these are the Q-values themselves.
        """
        hidden, shape = self.trunk(obs), (self.num_actions, self.num_atoms)
        if self.value is None:
            return self.actions(hidden).unflatten(1, shape)
        value_stream, advantage_stream = hidden.chunk(2, dim=1)
        advantages = self.actions(advantage_stream).unflatten(1, shape)
        return self.value(value_stream).unsqueeze(1) + advantages - advantages.mean(dim=1, keepdim=True)

    def mean(self, logits: Tensor) -> Tensor:
        """The expected return of each distribution: (..., K) becomes (...)."""
        return logits.softmax(dim=-1) @ self.atoms if self.num_atoms > 1 else logits.squeeze(-1)

    def forward(self, obs: Obs) -> Tensor:
        """Q(s, a), as (N, A)."""
        return self.mean(self.logits(obs))

    @torch.no_grad()
    def act(self, obs: Obs, epsilon: float, graphed: Any = None) -> Tensor:
        """Epsilon-greedy actions, (N,), on the CPU. `graphed` is this network as `run.graphed` gives it."""
        explore = torch.rand(len(obs)) < epsilon
        random_actions = torch.randint(self.num_actions, explore.shape)
        if explore.all():
            return random_actions
        q = (graphed or self)(obs).cpu()
        return torch.where(explore, random_actions, q.argmax(dim=1))

    def policy(self) -> tuple[Callable[[TimeStep], Tensor], str]:
        """How the network acts in evaluation, and that in words for result.json."""
        return lambda timestep: self.act(timestep.obs, self.eval_epsilon), f"epsilon-greedy {self.eval_epsilon}"


class Priorities:
    """Draws slots in proportion to their priorities, which lie in rows with a sum for each row.

    A sum is always recomputed from its row, never adjusted, so rounding errors cannot build up.
    """

    def __init__(self, size: int) -> None:
        self.width = math.isqrt(size // 32) + 1  # a batch searches the sums once, and a row for each of its draws
        self.rows = np.zeros((math.ceil(size / self.width), self.width))
        self.slots = self.rows.ravel()[:size]
        self.sums = np.zeros(len(self.rows))
        self.stale = np.zeros(len(self.rows), bool)  # rows that have changed since they were summed

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self.slots[slots] = priorities
        self.stale[slots // self.width] = True

    def sample(self, count: int) -> np.ndarray:
        """One slot from each of `count` equal shares of the total."""
        (stale,) = self.stale.nonzero()
        self.sums[stale], self.stale[stale] = self.rows.take(stale, axis=0).sum(axis=1), False

        short = 1 - 1e-12  # aiming just short of a total, a search cannot be rounded past it, on to an empty slot
        ends = self.sums.cumsum()
        mass = (np.arange(count) + torch.rand(count, dtype=torch.float64).numpy()) * (ends[-1] * short / count)
        rows = ends.searchsorted(mass, side="right")

        row_ends = self.rows.take(rows, axis=0).cumsum(axis=1)
        rest = np.minimum(np.maximum(mass - ends[rows] + self.sums[rows], 0), row_ends[:, -1] * short)
        return rows * self.width + (row_ends > rest[:, None]).argmax(axis=1)


class Transition(NamedTuple):
    frame_ids: list[int]  # of obs's frames, then of next_obs's
    action: int
    n_step_return: float
    discount: float


class Batch(NamedTuple):
    """B transitions. Their targets are returns + discounts * (the value of next_obs)."""

    obs: Obs
    actions: Tensor
    returns: Tensor
    discounts: Tensor
    next_obs: Obs
    weights: Tensor
    slots: Tensor


class Replay:
    """Prioritized n-step replay that stores each frame once.

    Frames go round a ring, and get ids as they come; a stack is a list of those. A transition shares the slot of its
    oldest frame, so it is overwritten before any other frame that it needs. Frames go on a GPU that has room for them.
    """

    if_lost = "--no-checkpoint-replay resumes the run without its replay buffer"

    def __init__(self, args: Args, task: Task, learner: torch.device) -> None:
        self.args, self.stack = args, args.frame_stack or 1
        least = max(args.batch_size, args.num_envs * (self.stack + args.n_step) * (self.stack + 1))
        if args.buffer_size < least:
            raise UsageError(
                f"--buffer-size {args.buffer_size} cannot hold a batch and the steps in progress; it needs {least}"
            )
        # A step stores a frame, and a stack more if it ends an episode. So does each resume.
        self.size = min(args.buffer_size, least + (args.total_timesteps + 100 * args.num_envs) * (self.stack + 1))
        slot_bytes = task.layout.frame_bytes + 8 * self.stack + 20
        place = device.place_buffer(self.size, slot_bytes, learner, f"--buffer-size {args.buffer_size}")
        self.frames = task.layout.empty(self.size, place)
        self.priorities, self.max_priority = Priorities(self.size), 1.0  # 0 where a slot has no transition
        self.integers = np.zeros((self.size, 2 * self.stack + 1), np.int32)
        self.floats = np.zeros((self.size, 2), np.float32)
        self.frame_slots, self.actions = self.integers[:, :-1], self.integers[:, -1]  # obs's frames, then next_obs's
        self.returns, self.discounts = self.floats.T
        self.tables: list[np.ndarray] = [self.integers, self.floats, self.priorities.slots]  # saved in checkpoints

        self.count = self.steps = 0  # frames and steps so far
        self.stacks: list[list[int]] = [[] for _ in range(args.num_envs)]  # what each environment shows
        # The stack, action and reward of each environment's steps whose returns are not yet known.
        self.n_step_buffers: list[list[tuple[list[int], int, float]]] = [[] for _ in range(args.num_envs)]

    def start(self, timestep: TimeStep) -> None:
        """Every environment has a new episode. After a resume, those that were in progress end as truncations."""
        envs = range(len(self.stacks))
        cut_short = [transition for env in envs for transition in self.flush(env, leave=0, terminated=False)]
        self.stacks = [self.append(timestep.obs[env]) for env in envs]
        self.store(cut_short)

    def add(self, actions: Tensor, rewards: Tensor, terminated: Tensor, timestep: TimeStep) -> None:
        """Store one step of every environment."""
        ended, restarted = terminated.tolist(), timestep.episode_start.tolist()
        for env, (action, reward) in enumerate(zip(actions.tolist(), rewards.tolist(), strict=True)):
            self.n_step_buffers[env].append((self.stacks[env], action, reward))
        self.steps += len(actions)

        # Nothing is bootstrapped from the frame after an episode terminates, so that one is not stored.
        envs = [env for env in range(len(actions)) if not (ended[env] and restarted[env])]
        frame_ids = self.append(timestep.final_obs[:, -1][np.array(envs, int)])
        for env, frame_id in zip(envs, frame_ids, strict=True):
            self.stacks[env] = [*self.stacks[env][1:], frame_id]
        transitions = []
        for env in range(len(actions)):
            transitions += self.flush(env, 0 if ended[env] or restarted[env] else self.args.n_step - 1, ended[env])
        for episode in timestep.episodes:
            self.stacks[episode.env] = self.append(timestep.obs[episode.env])
        self.store(transitions)

    def flush(self, env: int, leave: int, terminated: bool) -> list[Transition]:
        """Turn all but the last `leave` waiting steps into transitions that lead to the present stack.

        return = sum_k gamma^k reward_k over the m steps since; discount = gamma^m, or 0 after a termination.
        """
        gamma, waiting, transitions = self.args.gamma, self.n_step_buffers[env], []
        while len(waiting) > leave:
            n_step_return = sum(gamma**k * reward for k, (_, _, reward) in enumerate(waiting))
            discount = 0.0 if terminated else gamma ** len(waiting)
            stack, action, _ = waiting.pop(0)
            transitions.append(Transition(stack + self.stacks[env], action, n_step_return, discount))
        return transitions

    def append(self, frames: Obs) -> list[int]:
        """Write frames over the oldest ones, whose transitions go with them, and return their ids."""
        frame_ids = list(range(self.count, self.count + len(frames)))
        self.count += len(frames)
        slots = np.array(frame_ids, int) % self.size
        self.priorities.set(slots, 0)
        self.frames[slots] = frames
        return frame_ids

    def store(self, transitions: list[Transition]) -> None:
        """New transitions get the largest priority so far."""
        if transitions:
            frame_ids, actions, returns, discounts = zip(*transitions, strict=True)
            frame_slots = np.array(frame_ids) % self.size
            slots = frame_slots[:, 0]
            self.frame_slots[slots], self.actions[slots] = frame_slots, actions
            self.returns[slots], self.discounts[slots] = returns, discounts
            self.priorities.set(slots, self.max_priority)

    def sample(self, beta: float) -> Batch:
        """P(i) = priority_i / sum of priorities, and weight_i = (N P(i))^-beta, divided by the batch's largest."""
        slots = self.priorities.sample(self.args.batch_size)
        priorities = self.priorities.slots[slots]
        stacks = self.frames[self.frame_slots[slots].reshape(-1, 2, self.stack).swapaxes(0, 1)]
        return Batch(
            obs=stacks[0],
            actions=torch.from_numpy(self.actions[slots].astype(np.int64)),
            returns=torch.from_numpy(self.returns[slots]),
            discounts=torch.from_numpy(self.discounts[slots]),
            next_obs=stacks[1],
            weights=torch.from_numpy(((priorities.min() / priorities) ** beta).astype(np.float32)),
            slots=torch.from_numpy(slots),
        )

    def reprioritize(self, slots: Tensor, td_errors: Tensor) -> None:
        """priority = (|KL loss or TD error| + eps)^alpha. A NaN is left for the loss to report."""
        errors = abs(td_errors.nan_to_num().numpy()).astype(np.float64)
        priorities = (errors + self.args.prioritized_replay_eps) ** self.args.prioritized_replay_alpha
        self.priorities.set(slots.numpy(), priorities)
        self.max_priority = max(self.max_priority, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        """All but the frames, which a checkpoint saves piece by piece."""
        tables = [torch.tensor(table[: self.count]) for table in self.tables]
        host = {"count": self.count, "steps": self.steps, "stacks": self.stacks, "windows": self.n_step_buffers}
        return {"tables": tables, "top_priority": self.max_priority, "host": host}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for table, saved in zip(self.tables, state["tables"], strict=True):
            table[: len(saved)] = saved[: self.size].numpy()
        self.priorities.stale[:], self.max_priority = True, float(state["top_priority"])
        host = state["host"]
        self.count, self.steps = host["count"], host["steps"]
        self.stacks, self.n_step_buffers = host["stacks"], host["windows"]


def linear_schedule(start: float, end: float, elapsed: float, duration: float) -> float:
    """`start` until `elapsed` is 0, `end` once it is `duration`, and a straight line between."""
    if elapsed <= 0:
        return start
    return end if elapsed >= duration else start + (end - start) * elapsed / duration


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def pick(logits: Tensor, actions: Tensor) -> Tensor:
    """(B, K), from logits, (B, A, K), and one action for each row."""
    return logits.gather(1, actions.view(-1, 1, 1).expand(-1, 1, logits.shape[2])).squeeze(1)


def project(returns: Tensor, probs: Tensor, atoms: Tensor) -> Tensor:
    """Share each return's probability between the two atoms around it, so that the mean is kept.

    A return beyond the atoms goes to the outermost. returns, probs: (B, J). atoms: (K,). Returns (B, K).
    """
    spacing = (atoms[-1] - atoms[0]) / (len(atoms) - 1)
    distances = (returns.clamp(atoms[0], atoms[-1]).unsqueeze(2) - atoms).abs() / spacing
    return (probs.unsqueeze(2) * (1 - distances).clamp(min=0)).sum(dim=1)


def update(
    args: Args, network: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, batch: Batch, lr: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """One gradient step. Returns each transition's KL loss or TD error, which sets its priority, and the metrics."""
    with torch.no_grad():
        next_logits = target.logits(batch.next_obs)
        q_select = network(batch.next_obs) if args.double_q else target.mean(next_logits)
        next_logits = pick(next_logits, q_select.argmax(dim=1))
    logits, metrics = pick(network.logits(batch.obs), batch.actions), {}

    if args.distributional:  # KL(the projection of R + discount * Z_target(s', a') || Z(s, a))
        returns, probs = batch.returns[:, None] + batch.discounts[:, None] * network.atoms, next_logits.softmax(dim=1)
        targets = project(returns, probs, network.atoms)
        errors = losses = (targets.xlogy(targets) - targets * logits.log_softmax(dim=1)).sum(dim=1)
        metrics["charts/clipped_mass"] = (probs * (returns != returns.clamp(args.v_min, args.v_max))).sum(dim=1).mean()
    else:
        errors = batch.returns + batch.discounts * target.mean(next_logits) - network.mean(logits)
        losses = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    loss = (batch.weights * losses).mean()

    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    grad_norm = quick.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    metrics |= {"losses/td_loss": loss.detach(), "losses/q_values": network.mean(logits.detach()).mean()}
    return errors.detach(), metrics | {"losses/grad_norm": grad_norm}


@torch.no_grad()
def update_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Move the target's weights by tau towards the network's. Buffers, such as BatchNorm's statistics, are copied."""
    torch._foreach_lerp_(list(target.parameters()), list(network.parameters()), tau)
    for old_buffer, new_buffer in zip(target.buffers(), network.buffers(), strict=True):
        old_buffer.copy_(new_buffer)


def train(args: Args) -> dict[str, Any]:
    """Train, or resume the run in args.run_dir. Returns what result.json holds."""
    with Run(args, make_env) as run:
        args = run.args  # with every value in force
        network = run.prepare(QNetwork(args, run.task))
        if run.nothing_to_train:  # a finished run, --eval-only or --dry-run
            return run.finish()
        target = copy.deepcopy(network).requires_grad_(False)
        for layer in target.modules():
            layer.training = isinstance(layer, NoisyDense)  # it has noise of its own, and is otherwise as in evaluation
        optimizer = quick.Adam(network.parameters(), args.learning_rate, eps=args.adam_eps)
        replay = Replay(args, run.task, run.device)
        # All that a checkpoint holds. A resumed run gets it back here.
        saved_replay = replay if args.checkpoint_replay else None
        run.start(network, target=target, optimizer=optimizer, replay=saved_replay)
        # On a CPU these are the functions themselves. They take tensors to a GPU and back, as CUDA graphs if asked.
        graphed, learn = run.graphed(network), run.graphed(partial(update, args, network, target, optimizer), optimizer)

        total = args.total_timesteps
        warm_up = max(args.learning_starts, args.n_step * args.num_envs)  # the first returns take n steps to complete
        if run.last_step <= warm_up:
            print(f"The run ends within the {warm_up:,} steps of --learning-starts, so it learns nothing")

        envs = run.make_envs()
        timestep = envs.reset()
        replay.start(timestep)
        while run.running():  # which logs, evaluates and checkpoints when they are due
            epsilon = linear_schedule(args.start_e, args.end_e, run.step - warm_up, args.exploration_fraction * total)
            beta = linear_schedule(args.prioritized_replay_beta, 1.0, run.step, total)
            lr = learning_rate(args, run.step)
            run.metrics.update({"charts/epsilon": epsilon, "charts/beta": beta, "charts/learning_rate": lr})

            actions = network.act(timestep.obs, epsilon, graphed)
            envs.send(actions)  # with a GPU or --spare-cores, the emulators run while the network learns
            for step in range(run.step + 1, run.step + args.num_envs + 1):
                if step % args.train_frequency == 0 and replay.steps + args.num_envs > warm_up:
                    batch = replay.sample(beta)
                    td_errors, metrics = learn(batch, lr)
                    replay.reprioritize(batch.slots, td_errors)
                    run.metrics.update(metrics)
                if step % args.target_network_frequency == 0:
                    update_target(target, network, args.tau)
            timestep = envs.receive()  # raw rewards, and Gymnasium's info
            rewards, terminated = learning_signal(args, timestep)
            replay.add(actions, rewards, terminated, timestep)
            run.advance(args.num_envs, timestep.episodes)
        return run.finish()


def load(run_dir: str | Path) -> QNetwork:
    """The trained network of a run. It maps a batch of observations to Q-values."""
    return common.load_network(run_dir, Args, make_env, QNetwork)


if __name__ == "__main__":
    common.launch(train, Args)
