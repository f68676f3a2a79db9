"""Gymnasium environments, stepped in this process or in others.

Gymnasium's own vector environments would cast a misdescribed observation in silence, and their processes would die of
a stop signal before the run has saved.
"""

import contextlib
import functools
import itertools
import math
import pickle
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import numpy as np

from common import processes
from common.envs.spaces import Arrays, Misdescribed
from common.errors import RunError, UsageError

if TYPE_CHECKING:
    from common.envs.task import Task

Infos = list[dict[str, Any]]


def blame(env_id: str, error: BaseException) -> RunError:
    """What an environment did, as the cause of the run's end."""
    if isinstance(error, Misdescribed):
        return RunError(f"the environment {env_id} {error}")
    deed = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else "raised an error"
    return RunError(f"the environment {env_id} {deed}:\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextlib.contextmanager
def blaming(env_id: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise blame(env_id, error) from error


class Group:
    """Environments that one process steps in turn. Each method returns images, vectors and infos first."""

    def __init__(self, task: Task, seeds: np.ndarray, record: bool) -> None:
        self.task, self.seeds = task, dict(enumerate(seeds.tolist()))
        with blaming(task.args.env_id):
            self.envs = [task.make(record and index == 0) for index in range(len(seeds))]

    def reset(self, mask: np.ndarray) -> tuple[Any, ...]:
        """The start of a new episode, for each environment in `mask`."""
        if not mask.any():
            return *self.task.layout.blank(0), []
        try:
            starts = [self.envs[i].reset(seed=self.seeds.pop(i, None)) for i in mask.nonzero()[0].tolist()]
            return *self.task.layout.read([obs for obs, _ in starts]), [dict(info) for _, info in starts]
        except (Exception, SystemExit) as error:
            raise blame(self.task.args.env_id, error) from error

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        observations, infos, outcomes, choices = [], [], [], self.task.actions
        try:
            for env, action in zip(self.envs, actions.tolist(), strict=True):
                observation, reward, terminated, truncated, info = env.step(choices[action])
                reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
                if not math.isfinite(reward):
                    raise Misdescribed("gave a reward of NaN or infinity")
                observations.append(observation)
                infos.append(dict(info))  # which the environment may write over
                outcomes.append((reward, bool(terminated), bool(truncated)))
            rewards, ends, cuts = np.array(outcomes).T
            return *self.task.layout.read(observations), infos, rewards, ends > 0, cuts > 0
        except (Exception, SystemExit) as error:
            raise blame(self.task.args.env_id, error) from error

    def render(self, _: object) -> tuple[Any, ...]:
        return (self.envs[0].render(),)

    def close(self) -> None:
        while self.envs:  # an emulator that is still referred to at the exit prints a page about leaks
            self.envs.pop().close()


def can_pickle(value: Any) -> bool:
    try:
        return bool(pickle.dumps(value))
    except Exception:
        return False


def serve(pipe: Connection, task: Task, seeds: np.ndarray, record: bool) -> None:
    """A child process's side: call a Group's methods for the parent until it hangs up."""
    with contextlib.closing(Group(task, seeds, record)) as group:
        while True:
            method, argument = pipe.recv()
            answer = list(getattr(group, method)(argument))
            if len(answer) > 2:
                answer[2] = [{key: value for key, value in info.items() if can_pickle(value)} for info in answer[2]]
            pipe.send(answer)


class Groups:
    """One environment for each seed, in `count` groups. Each is in a child process, but for the first with `here`."""

    def __init__(self, task: Task, seeds: np.ndarray, count: int, here: bool, record: bool) -> None:
        edges = np.linspace(0, len(seeds), min(count, len(seeds)) + 1, dtype=int)
        self.shares = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self.own = self.shares.pop(0) if here else None
        self.group = Group(task, seeds[self.own], record) if here else None
        name = f"the process of the environment {task.args.env_id}"
        self.children = [processes.Child(name, serve, task, seeds[s], record and s.start == 0) for s in self.shares]
        self.stacks = task.layout.blank(len(seeds), task.args.frame_stack or 1)
        self.infos: Infos = [{} for _ in seeds]

    def send(self, argument: np.ndarray, method: str = "step") -> None:
        """The children begin now. This process does its own share in `answers`."""
        for child, share in zip(self.children, self.shares, strict=True):
            child.send((method, argument[share]))
        self.own_share = self.group and functools.partial(getattr(self.group, method), argument[self.own])

    def answers(self) -> Any:
        answers = [*([self.own_share()] if self.own_share else []), *(child.receive() for child in self.children)]
        if len(answers) == 1:
            return answers[0]
        columns = zip(*answers, strict=True)
        return [list(itertools.chain(*c)) if isinstance(c[0], list) else np.concatenate(c) for c in columns]

    def reset(self, mask: np.ndarray) -> tuple[Arrays, Infos]:
        self.send(mask, "reset")
        *frames, infos = self.answers()
        self.stacks, self.infos = (
            (self.stacks[0].copy(), self.stacks[1].copy()),
            list(self.infos),
        )  # the caller has those
        for stack, frame in zip(self.stacks, frames, strict=True):
            stack[mask] = 0
            stack[mask, -1] = frame
        for env, info in zip(mask.nonzero()[0].tolist(), infos, strict=True):
            self.infos[env] = info
        return self.stacks, self.infos

    def receive(self) -> tuple[Arrays, Infos, np.ndarray, np.ndarray, np.ndarray]:
        """Frames, infos, rewards, terminated and truncated."""
        images, vectors, self.infos, rewards, terminated, truncated = self.answers()
        self.stacks = (
            np.concatenate([self.stacks[0][:, 1:], images[:, None]], axis=1),
            np.concatenate([self.stacks[1][:, 1:], vectors[:, None]], axis=1),
        )
        return self.stacks, self.infos, rewards, terminated, truncated

    def render(self) -> Any:
        """The first environment's picture."""
        if self.group:
            return self.group.render(None)[0]
        self.children[0].send(("render", None))
        return self.children[0].receive()[0]

    def close(self) -> None:
        processes.end(self.children)
        if self.group:
            with contextlib.suppress(Exception, SystemExit):  # a broken simulator must not hide why the run ended
                self.group.close()
