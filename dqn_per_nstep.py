"""DQN with a dueling network, double Q-learning, n-step returns and prioritized replay.

    python dqn_per_nstep.py --env-id BreakoutNoFrameskip-v4
    python dqn_per_nstep.py --no-dueling --no-double-q --n-step 1 --prioritized-replay-alpha 0   # plain DQN

Mnih et al. 2015, Human-level control through deep reinforcement learning
van Hasselt et al. 2016, Deep reinforcement learning with double Q-learning: arxiv.org/abs/1509.06461
Schaul et al. 2016, Prioritized experience replay: arxiv.org/abs/1511.05952
Wang et al. 2016, Dueling network architectures: arxiv.org/abs/1511.06581
Hessel et al. 2018, Rainbow, whose settings these are: arxiv.org/abs/1710.02298

Departures from the papers:
- Of Rainbow's six parts, distributional values and noisy layers are left out. So the loss is Huber's, a priority
  is an absolute TD error, and exploration is epsilon-greedy, on Dopamine's schedule.
- Four environments act at once. There is still one update for every four steps.
- Importance weights are divided by the batch's largest, not the buffer's.
- The gradient that the two streams send into the convolutions is not scaled by 1/sqrt(2).
- A time limit is no ending: returns bootstrap through it.
"""

import common  # noqa: F401  # isort: skip  (first, because it configures torch's threads)

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.device import Dense, autocast, clip_gradients, place_buffer, upload
from common.envs import TimeStep
from common.errors import Refused
from common.evaluate import Policy
from common.flags import (
    FREE,
    BelowOne,
    Count,
    Few,
    Flags,
    Fraction,
    Limit,
    Needs,
    Positive,
    Presets,
    Range,
    Share,
    Size,
    Weight,
)
from common.folder import write_arrays
from common.launch import launch
from common.observations import Obs
from common.run import Run
from common.task import Task


@dataclass
class Args(Flags):
    # A type such as Few or Fraction is an int or float with a range. FREE flags may change when a run is resumed.
    num_envs: Few = 4
    """environments that act at once; the number of steps for each update stays the same"""
    network: Literal["nature", "small", "thin", "tiny"] = "nature"
    """the convolutions: those of Mnih et al. 2015, of Mnih et al. 2016, or one of two quick sets"""
    hidden_size: Few = 512
    """units in the last hidden layer, for each stream"""
    layer_norm: bool = False
    """normalise the last hidden layer"""
    orthogonal_init: bool = False
    """start from orthogonal weights and biases of 0, in place of torch's defaults"""
    dueling: bool = True
    """learn a state's value and its actions' advantages in two streams"""

    gamma: Fraction = 0.99
    """the discount"""
    n_step: Size = 3
    """rewards in a return before it bootstraps"""
    double_q: bool = True
    """the online network picks the next action, and the target network values it"""
    target_network_frequency: Size = 8_000
    """steps between updates of the target network"""
    tau: Share = 1.0
    """how far each of those moves the target towards the online network; 1 copies it"""

    learning_rate: Positive = 6.25e-5
    """Adam's step size"""
    anneal_lr: bool = False
    """lower the learning rate linearly to 0"""
    anneal_fraction: Annotated[Share, Needs("anneal_lr")] = 1.0
    """the last part of the run, over which it falls"""
    adam_eps: Positive = 1.5e-4
    """Adam's epsilon"""
    huber_delta: Limit = 1.0
    """the TD error past which the loss is linear; inf gives the squared loss"""
    max_grad_norm: Limit = 10.0
    """longer gradients are scaled down to this"""
    batch_size: Few = 32
    """transitions in an update"""
    train_frequency: Size = 4
    """steps, over all environments, for each update"""
    learning_starts: Count = 20_000
    """steps of warm-up before the first update"""

    buffer_size: Annotated[int, Range(1, 2**31 - 1, "from 1 to 2^31 - 1")] = 1_000_000
    """frames in the replay buffer; nearly every one starts a transition"""
    prioritized_replay_alpha: Fraction = 0.5
    """the exponent of priorities; 0 samples uniformly"""
    prioritized_replay_beta: Fraction = 0.4
    """the exponent of importance weights at the start; it rises to 1"""
    prioritized_replay_eps: Positive = 1e-6
    """added to each priority, so that none is 0"""
    keep_positive: BelowOne = 0.0
    """the chance that a transition with a positive return stays for another lap of the buffer"""
    keep_negative: BelowOne = 0.0
    """the same for a negative return"""
    checkpoint_replay: Annotated[bool, FREE] = True
    """save the buffer with each checkpoint; without it, a resumed run warms up again"""
    export_replay: Annotated[bool, FREE] = False
    """write the buffer to replay.npz at the end"""

    start_e: Fraction = 1.0
    """the chance of a random action during the warm-up"""
    end_e: Fraction = 0.01
    """the chance that it falls to"""
    exploration_fraction: Fraction = 0.025
    """the part of the run that the fall takes"""
    temperature: Weight = 0.0
    """other actions are drawn from softmax(Q / temperature); 0 takes the best"""
    eval_epsilon: Annotated[Fraction, FREE] = 0.001
    """the chance of a random action in evaluation"""


PRESETS: Presets = {
    "paper": {},
    "fast": {
        "total_timesteps": 360_000,
        "num_envs": 16,
        "precision": "auto",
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


class QNetwork(nn.Module):
    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.eval_epsilon = args.eval_epsilon
        self.trunk = Trunk(args, task, args.hidden_size * (2 if args.dueling else 1))
        self.value = nn.Linear(args.hidden_size, 1) if args.dueling else None
        self.actions = nn.Linear(args.hidden_size, task.num_actions)
        if args.orthogonal_init:
            for part in self.children():
                init_orthogonal(part, math.sqrt(2) if part is self.trunk else 0.01)

    def forward(self, obs: Obs) -> Tensor:
        """Q(s, a), as (N, A). With dueling streams it is V(s) + A(s, a) - mean_a A(s, a)."""
        hidden = self.trunk(obs)
        if self.value is None:
            return self.actions(hidden)
        value_stream, advantage_stream = hidden.chunk(2, dim=1)
        advantages = self.actions(advantage_stream)
        return self.value(value_stream) + advantages - advantages.mean(dim=1, keepdim=True)

    @torch.no_grad()
    def act(self, obs: Obs, epsilon: float, temperature: float = 0.0) -> Tensor:
        """Epsilon-greedy actions, (N,), on the CPU."""
        explore = torch.rand(len(obs.image)) < epsilon
        random_actions = torch.randint(self.actions.out_features, explore.shape)
        if explore.all():
            return random_actions
        q = self(obs).cpu()
        if temperature:  # adding Gumbel noise makes the argmax a draw from the softmax
            q = q - temperature * torch.empty_like(q).exponential_().log()
        return torch.where(explore, random_actions, q.argmax(dim=1))

    def policy(self) -> tuple[Policy, str]:
        return lambda obs, first: self.act(obs, self.eval_epsilon), f"epsilon-greedy {self.eval_epsilon}"


class Priorities:
    """Draws slots in proportion to their priorities, which lie in rows of about sqrt(size) with a sum for each row.

    A sum is always recomputed from its row, never adjusted, so rounding errors cannot build up.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.width = math.isqrt(size - 1) + 1
        self.rows = torch.zeros(self.width, self.width, dtype=torch.float64, device=device)
        self.sums = self.rows.sum(dim=1)
        self.slots = self.rows.view(-1)

    def set(self, slots: Tensor, priorities: Tensor) -> None:
        self.slots[slots] = priorities
        rows = slots // self.width
        self.sums[rows] = self.rows.index_select(0, rows).sum(dim=1)

    def sample(self, count: int) -> Tensor:
        """One slot from each of `count` equal shares of the total."""
        short = 1 - 1e-12  # aiming just short of a total, a search cannot be rounded past it, on to an empty slot
        ends = self.sums.cumsum(dim=0)
        shares = torch.arange(count, device=ends.device) + ends.new_empty(count).uniform_()
        mass = shares / count * (ends[-1] * short)
        rows = torch.searchsorted(ends, mass, right=True)

        row_ends = self.rows.index_select(0, rows).cumsum(dim=1)
        rest = (mass - ends[rows] + self.sums[rows]).clamp(min=0).minimum(row_ends[:, -1] * short)
        return rows * self.width + torch.searchsorted(row_ends, rest.unsqueeze(1), right=True).squeeze(1)


PendingStep = tuple[list[int], int, float]  # the stack, action and reward of a step whose return is not yet known


class Transition(NamedTuple):
    frames: list[int]  # the numbers of obs's frames, then of next_obs's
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

    Frames go round a ring, numbered as they come, and a stack is a list of those numbers. A transition shares the
    slot of its oldest frame, so it is overwritten before any other frame that it needs.
    """

    def __init__(self, args: Args, task: Task, device: torch.device) -> None:
        self.args, self.size, self.stack = args, args.buffer_size, args.frame_stack or 1
        least = max(args.batch_size, args.num_envs * (self.stack + args.n_step) * (self.stack + 1))
        if self.size < least:
            raise Refused(f"--buffer-size {self.size} cannot hold a batch and the steps in progress; it needs {least}")
        self.device = place_buffer(self.size, task.layout.frame_bytes + 8 * self.stack + 20, device)
        self.frames = task.layout.empty(self.size, self.device)
        # A transition's links are the slots of obs's frames, then those of next_obs's, then its action.
        self.links = torch.zeros(self.size, 2 * self.stack + 1, dtype=torch.int32, device=self.device)
        self.payoffs = torch.zeros(self.size, 2, device=self.device)  # its n-step return and its discount
        self.priorities = Priorities(self.size, self.device)  # 0 where a slot has no transition
        self.tables = self.links, self.payoffs, self.priorities.slots
        self.top_priority = torch.ones((), dtype=torch.float64, device=self.device)

        self.count = self.steps = 0  # frames and steps so far
        self.pinned: set[int] = set()  # slots that a kept transition needs for another lap
        self.stacks: list[list[int]] = [[] for _ in range(args.num_envs)]  # what each environment shows
        self.windows: list[list[PendingStep]] = [[] for _ in range(args.num_envs)]

    def start(self, now: TimeStep) -> None:
        """Every environment has a new game. After a resume, the games that were in progress end as truncations."""
        envs = range(len(self.stacks))
        cut_short = [transition for env in envs for transition in self.flush(env, leave=0, terminated=False)]
        self.begin_games(now.obs, list(envs))
        self.store(cut_short)

    def add(self, actions: Tensor, now: TimeStep) -> None:
        """Store one step of every environment."""
        terminated, first = now.terminated.tolist(), now.first.tolist()
        for env, (action, reward) in enumerate(zip(actions.tolist(), now.reward.tolist(), strict=True)):
            self.windows[env].append((self.stacks[env], action, reward))
        self.steps += len(actions)

        # Nothing is bootstrapped from the frame after a game is over, so that one is not stored.
        envs = [env for env in range(len(actions)) if not (terminated[env] and first[env])]
        for env, number in zip(envs, self.append(Obs(*(part[envs, -1] for part in now.last_obs))), strict=True):
            self.stacks[env] = [*self.stacks[env][1:], number]
        transitions = []
        for env in range(len(actions)):
            leave = 0 if terminated[env] or first[env] else self.args.n_step - 1
            transitions += self.flush(env, leave, terminated[env])
        self.begin_games(now.obs, [game.env for game in now.games])
        self.store(transitions)

    def begin_games(self, obs: Obs, envs: list[int]) -> None:
        """Store the whole first stack of these environments' new games."""
        for env in envs:
            self.stacks[env] = self.append(Obs(*(part[env] for part in obs)))

    def flush(self, env: int, leave: int, terminated: bool) -> list[Transition]:
        """Turn all but the last `leave` pending steps into transitions that lead to the present stack.

        return = sum_k gamma^k reward_k over the m steps since; discount = gamma^m, or 0 after a termination.
        """
        gamma, window, transitions = self.args.gamma, self.windows[env], []
        while len(window) > leave:
            n_step_return = sum(gamma**k * reward for k, (_, _, reward) in enumerate(window))
            discount = 0.0 if terminated else gamma ** len(window)
            stack, action, _ = window.pop(0)
            transitions.append(Transition(stack + self.stacks[env], action, n_step_return, discount))
        return transitions

    def append(self, frames: Obs) -> list[int]:
        """Write frames over the oldest ones, and return their numbers."""
        numbers: list[int] = []
        while len(numbers) < len(frames.image):
            if not self.is_kept(self.count % self.size):
                numbers.append(self.count)
            self.count += 1
        slots = self.evict([number % self.size for number in numbers])
        for ring, part in zip(self.frames, frames, strict=True):
            ring[slots] = upload(part, self.device)
        return numbers

    def evict(self, slots: list[int]) -> Tensor:
        """Forget the transitions in these slots, which are returned as a tensor."""
        indices = upload(torch.tensor(slots, dtype=torch.long), self.device)
        self.priorities.set(indices, torch.zeros_like(self.top_priority))
        return indices

    def is_kept(self, slot: int) -> bool:
        """Prioritized forgetting: does a transition that stays for another lap need this slot, whose turn has come?"""
        if not (self.args.keep_positive or self.args.keep_negative):
            return False
        payoff = self.payoffs[slot, 0] if self.priorities.slots[slot] else 0
        if payoff and torch.rand(()) < (self.args.keep_positive if payoff > 0 else self.args.keep_negative):
            self.pinned.update(self.links[slot, :-1].tolist())
        else:
            self.evict([slot])
        needed = slot in self.pinned
        self.pinned.discard(slot)
        return needed

    def store(self, transitions: list[Transition]) -> None:
        """New transitions get the largest priority so far."""
        # When nearly every slot is spared, the ring can come round before a transition is complete.
        if whole := [t for t in transitions if t.frames[0] >= self.count - self.size]:
            rows = [[*(number % self.size for number in t.frames), t.action] for t in whole]
            links = upload(torch.tensor(rows, dtype=torch.int32), self.device)
            slots = links[:, 0].long()
            self.links[slots] = links
            self.payoffs[slots] = upload(torch.tensor([(t.n_step_return, t.discount) for t in whole]), self.device)
            self.priorities.set(slots, self.top_priority)

    def sample(self, beta: float) -> Batch:
        """P(i) = priority_i / sum of priorities, and weight_i = (N P(i))^-beta, divided by the batch's largest."""
        slots = self.priorities.sample(self.args.batch_size)
        priorities, links = self.priorities.slots[slots], self.links[slots]
        weights = (priorities.min() / priorities).pow(beta).float()
        obs, next_obs = self.gather(links[:, : self.stack]), self.gather(links[:, self.stack : -1])
        returns, discounts = self.payoffs[slots].unbind(dim=1)
        return Batch(obs, links[:, -1].long(), returns, discounts, next_obs, weights, slots)

    def gather(self, stacks: Tensor) -> Obs:
        """The frames in these slots, (B, stack)."""
        return Obs(*(ring.index_select(0, stacks.flatten()).unflatten(0, stacks.shape) for ring in self.frames))

    def reprioritize(self, slots: Tensor, td_errors: Tensor) -> None:
        """priority = (|TD error| + eps)^alpha. A NaN is left for the loss to report."""
        errors = td_errors.nan_to_num().abs().to(self.device).double()
        priorities = (errors + self.args.prioritized_replay_eps) ** self.args.prioritized_replay_alpha
        self.priorities.set(slots, priorities)
        self.top_priority.clamp_(min=priorities.max())

    def state_dict(self) -> dict[str, Any]:
        """All but the frames, which a checkpoint saves piece by piece."""
        tables = [table[: self.count].to("cpu", copy=True) for table in self.tables]
        host = {name: getattr(self, name) for name in ("count", "steps", "pinned", "stacks", "windows")}
        return {"tables": tables, "top_priority": self.top_priority, "host": host}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for table, saved in zip(self.tables, state["tables"], strict=True):
            table[: len(saved)] = saved
        self.priorities.sums.copy_(self.priorities.rows.sum(dim=1))
        self.top_priority.copy_(state["top_priority"])
        vars(self).update(state["host"])

    def arrays(self) -> dict[str, np.ndarray]:
        """For offline RL: the frames, and the transitions, whose obs and next_obs are rows of frame indices."""
        slots = self.priorities.slots.nonzero().squeeze(1)
        links, payoffs = self.links[slots].cpu().numpy(), self.payoffs[slots].cpu().numpy()
        images, vectors = (ring[: self.count].cpu().numpy() for ring in self.frames)
        return {
            "images": images,
            "vectors": vectors,
            "obs": links[:, : self.stack],
            "next_obs": links[:, self.stack : -1],
            "actions": links[:, -1],
            "returns": payoffs[:, 0],
            "discounts": payoffs[:, 1],
        }


def linear_schedule(start: float, end: float, elapsed: float, duration: float) -> float:
    """`start` until `elapsed` is 0, `end` once it is `duration`, and a straight line between."""
    if elapsed <= 0:
        return start
    return end if elapsed >= duration else start + (end - start) * elapsed / duration


def learning_rate(args: Args, step: int) -> float:
    """Constant or, when annealed, falling linearly to 0 over the last part of the run."""
    left = max(0.0, 1 - step / args.total_timesteps)
    return args.learning_rate * (min(1.0, left / args.anneal_fraction) if args.anneal_lr else 1.0)


def bootstrap_target(returns: Tensor, discounts: Tensor, q_select: Tensor, q_value: Tensor) -> Tensor:
    """R + discount * q_value[argmax q_select]; double Q-learning when the two come from different networks.

    returns, discounts: (B,). q_select, q_value: (B, A).
    """
    best = q_select.argmax(dim=1, keepdim=True)
    return returns + discounts * q_value.gather(1, best).squeeze(1)


def weighted_huber(q: Tensor, targets: Tensor, weights: Tensor, delta: float) -> Tensor:
    """mean(weight * L(target - q)), where L(x) is x^2 / 2 up to |x| = delta and linear beyond. All are (B,)."""
    return (weights * F.huber_loss(q, targets, reduction="none", delta=delta)).mean()


def update(
    args: Args, network: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, batch: Batch, lr: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """One gradient step. Returns the TD errors and the metrics."""
    with torch.no_grad():
        q_next = target(batch.next_obs)
        q_select = network(batch.next_obs) if args.double_q else q_next
        targets = bootstrap_target(batch.returns, batch.discounts, q_select, q_next)
    q = network(batch.obs).gather(1, batch.actions.unsqueeze(1)).squeeze(1)
    loss = weighted_huber(q, targets, batch.weights, args.huber_delta)

    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    grad_norm = clip_gradients(network.parameters(), args.max_grad_norm)
    optimizer.step()
    q = q.detach()
    return targets - q, {"losses/td_loss": loss.detach(), "losses/q_values": q.mean(), "losses/grad_norm": grad_norm}


def train(args: Args) -> None:
    with Run(args, outputs=["replay.npz"] if args.export_replay else []) as run:
        network = run.prepare(QNetwork(args, run.task))
        target = copy.deepcopy(network).requires_grad_(False)
        optimizer = torch.optim.Adam(network.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        replay = Replay(args, run.task, run.device)
        # All that a checkpoint holds. A resumed run gets it back here.
        run.start(network, replay if args.checkpoint_replay else None, target=target, optimizer=optimizer)
        # These three are the functions themselves or, with --cudagraphs, recordings of them.
        learn = run.graphed(partial(update, args, network, target, optimizer), optimizer)
        sample = run.graphed(replay.sample, on=replay.device)
        reprioritize = run.graphed(replay.reprioritize, on=replay.device)

        total = args.total_timesteps
        warm_up = max(args.learning_starts, args.n_step * args.num_envs)  # the first returns take n steps to complete
        if run.last_step <= warm_up:
            run.logger.say(f"The run ends within the {warm_up:,} steps of --learning-starts, so it learns nothing")

        envs = run.make_envs()
        now = envs.reset()  # the observations, and the reward and endings of the step that led to them
        replay.start(now)
        while run.running():
            epsilon = linear_schedule(args.start_e, args.end_e, run.step - warm_up, args.exploration_fraction * total)
            beta = linear_schedule(args.prioritized_replay_beta, 1.0, run.step, total)
            lr = learning_rate(args, run.step)
            run.metrics.update({"charts/epsilon": epsilon, "charts/beta": beta, "charts/learning_rate": lr})

            actions = network.act(now.obs, epsilon, args.temperature)
            envs.send(actions)  # beside a GPU, the emulators run while it learns
            for step in range(run.step + 1, run.step + args.num_envs + 1):
                if step % args.train_frequency == 0 and replay.steps + args.num_envs > warm_up:
                    batch = sample(beta)
                    td_errors, metrics = learn(upload(batch, run.device), lr)
                    reprioritize(batch.slots, td_errors)
                    run.metrics.update(metrics)
                if step % args.target_network_frequency == 0:
                    for old, new in zip(target.parameters(), network.parameters(), strict=True):
                        old.lerp_(new.detach(), args.tau)
            now = envs.receive()
            replay.add(actions, now)
            run.record(args.num_envs, now.games)

        if args.export_replay:
            write_arrays(run.path / "replay.npz", replay.arrays())
        run.finish()


if __name__ == "__main__":
    launch(train, Args, PRESETS, QNetwork)
