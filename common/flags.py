"""The flags that every script has, their ranges, and the command line."""

import ast
import contextlib
import difflib
import io
import json
import math
import re
from dataclasses import asdict, dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

import tyro

from common.errors import Refused


@dataclass(frozen=True)
class Range:
    """The values that a flag takes: `words` says them, for the message that refuses the others."""

    low: float
    high: float
    words: str


@dataclass(frozen=True)
class Needs:
    """The flag without which this one has no effect."""

    other: str


TINY, HUGE = 1e-30, 1e30
Count = Annotated[int, Range(0, 2**62, "0 or more")]
Size = Annotated[int, Range(1, 2**62, "1 or more")]
Few = Annotated[int, Range(1, 4096, "from 1 to 4096")]
Fraction = Annotated[float, Range(0, 1, "from 0 to 1")]
Share = Annotated[float, Range(TINY, 1, "above 0 and at most 1")]
BelowOne = Annotated[float, Range(0, 0.9999, "from 0 to 0.9999")]
Number = Annotated[float, Range(-HUGE, HUGE, "a finite number")]
Weight = Annotated[float, Range(0, HUGE, "a finite number, 0 or more")]
Positive = Annotated[float, Range(TINY, HUGE, "a finite number above 0")]
Limit = Annotated[float, Range(TINY, math.inf, "above 0, or inf for no limit")]
Switch = tyro.conf.DisallowNone[bool | None]  # left to the task unless it is given

FREE = "may change when a run is resumed"
Presets = dict[str, dict[str, Any]]


@dataclass
class Flags:
    env_id: str = "BreakoutNoFrameskip-v4"
    """an Atari or Gymnasium id, or module:Name-v0 for your own environment"""
    preset: Literal["paper", "fast"] = "paper"
    """the published settings, or ones tuned for score per minute; a flag that is given beats the preset"""
    seed: Annotated[int, Range(0, 2**32 - 1, "from 0 to 4294967295")] = 1
    """seeds the weights, the exploration and every environment"""
    total_timesteps: Size = 10_000_000
    """agent steps, summed over environments; the length of every schedule"""
    num_envs: Few = 1
    """environments in all"""

    exp_name: Annotated[str | None, FREE] = None
    """a label for the folder and for wandb; if None, the script's name"""
    run_dir: Annotated[str | None, FREE] = None
    """the run's folder; the same command with the same folder resumes; if None, a new one under runs/"""
    dry_run: Annotated[bool, FREE] = False
    """check the flags and the task, print the values in force as JSON, and train nothing"""
    cuda: Annotated[Switch, FREE] = None
    """insist on CUDA, or on the CPU; if None, CUDA if there is one"""
    device: Annotated[str | None, FREE] = None
    """any torch device, such as cuda:1 or mps"""
    cudagraphs: Annotated[bool, FREE] = False
    """capture the update as a CUDA graph; this has not yet been run on a GPU"""
    precision: Literal["float32", "bfloat16", "auto"] = "float32"
    """of the trunk's arithmetic, not of weights, heads or losses; auto is bfloat16 for images if the hardware has it"""
    checkpoint_frequency: Annotated[Count, FREE] = 100_000
    """steps between checkpoints; 0 saves only when the run ends or is stopped"""
    keep_checkpoints: Annotated[Size, FREE] = 5
    """how many of the newest checkpoints stay"""
    load_model: str | None = None
    """start from the weights in this model.pt or run folder"""
    stop_at: Annotated[Size | None, FREE] = None
    """end at this step, on the full schedule; the run can go on later"""
    target_return: Number | None = None
    """end when the mean of the last 20 training games reaches this"""

    env_kwargs: str = "{}"
    """the environment's keyword arguments, as a JSON object or a file that holds one"""
    action_table: str | None = None
    """the continuous actions to choose from, as a JSON list of rows or a file that holds one"""
    frame_skip: Few | None = None
    """frames that each action lasts; if None, 4 on Atari, else 1"""
    frame_stack: Annotated[int, Range(1, 64, "from 1 to 64")] | None = None
    """observations that the agent sees at once; if None, 4 on Atari, else 1"""
    frame_size: Annotated[int, Range(1, 1024, "from 1 to 1024")] | None = None
    """resize images to this many pixels square; if None, 84 on Atari, else as they come"""
    grayscale: Switch = None
    """turn colour images grey; if None, on for Atari alone"""
    center_frames: bool = False
    """subtract the mean image of random play from the network's input, and scale it up fourfold"""
    clip_rewards: Switch = None
    """learn from rewards clipped to [-1, 1]; if None, on for Atari alone"""
    reward_scale: Number = 1.0
    """multiplies rewards after clipping, for learning only; a negative one minimises a cost"""
    terminal_on_life_loss: Switch = None
    """a lost life cuts the bootstrap, and the game goes on; if None, on for Atari alone"""
    max_episode_steps: Size | None = None
    """truncate games at this many agent steps; if None, 108,000 frames on Atari, else the task's own limit"""
    negative_reward_limit: Size | None = None
    """end a training episode after this many negative rewards in a row"""
    negative_reward_penalty: Annotated[Weight, Needs("negative_reward_limit")] = 0.0
    """taken from the learning reward when an episode is ended that way"""

    eval_episodes: Annotated[Count, FREE] = 30
    """games in each evaluation; 0 skips it"""
    eval_frequency: Annotated[Count, FREE] = 0
    """steps between evaluations during training; 0 evaluates only at the end"""
    eval_only: Annotated[bool, FREE] = False
    """evaluate the agent in --run-dir, and train nothing"""
    capture_video: Annotated[bool, FREE] = False
    """film the evaluation games of one environment, into videos/"""
    render: Annotated[bool, FREE] = False
    """show those games in a window"""

    log_frequency: Annotated[Size, FREE] = 1_000
    """steps between lines of losses in metrics.jsonl"""
    track: Annotated[bool, FREE] = False
    """log to Weights & Biases (always on under a sweep agent)"""
    wandb_project_name: Annotated[str, FREE] = "atari-baselines"
    """the wandb project"""
    wandb_entity: Annotated[str | None, FREE] = None
    """the wandb user or team"""
    tensorboard: Annotated[bool, FREE] = False
    """write the same metrics for TensorBoard"""


AnyFlags = TypeVar("AnyFlags", bound=Flags)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def traits(cls: type[Flags]) -> dict[str, list[Any]]:
    """Everything that each field's annotation is made of: its types, its Range, Needs, FREE."""

    def parts(hint: Any) -> list[Any]:
        return [hint, *(part for inner in get_args(hint) for part in parts(inner))]

    return {name: parts(hint) for name, hint in get_type_hints(cls, include_extras=True).items()}


def check(args: Flags) -> None:
    """Refuse a value outside its range, or at odds with another flag's."""
    for name, parts in traits(type(args)).items():
        value = getattr(args, name)
        for allowed in parts:
            if isinstance(allowed, Range) and value is not None and not allowed.low <= value <= allowed.high:
                raise Refused(f"{flag(name)} must be {allowed.words}, not {value}")
    for name in ("eval_frequency", "eval_only", "capture_video", "render"):
        if getattr(args, name) and not args.eval_episodes:
            raise Refused(f"{flag(name)} needs evaluation games; raise --eval-episodes above 0")
    if args.stop_at and args.stop_at > args.total_timesteps:
        raise Refused(f"--stop-at {args.stop_at} is past --total-timesteps {args.total_timesteps}; lower it")
    if args.reward_scale == 0:
        raise Refused("--reward-scale 0 leaves nothing to learn from; 1 keeps rewards as they are")


def refuse_idle(args: Flags, preset: Flags) -> None:
    """Refuse a change from the preset to a flag that `Needs` another, which is off."""
    for name, parts in traits(type(args)).items():
        changed = getattr(args, name) != getattr(preset, name)
        for needs in parts:
            if changed and isinstance(needs, Needs) and not getattr(args, needs.other):
                raise Refused(f"{flag(name)} has no effect without {flag(needs.other)}")


def to_json(args: Flags) -> dict[str, Any]:
    """The flags by field name. JSON has no infinity, so that is the text "inf"."""
    return {name: "inf" if value == math.inf else value for name, value in asdict(args).items()}


def from_json(cls: type[Flags], config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `cls` that `config` holds, as they were before `to_json`. A switch added since then was off."""
    config = {name: False for name, default in asdict(cls()).items() if isinstance(default, bool)} | config
    known = {name: parts for name, parts in traits(cls).items() if name in config}
    return {
        name: math.inf if float in parts and config[name] == "inf" else config[name] for name, parts in known.items()
    }


def read_literal(name: str, text: str) -> Any:
    """A flag's JSON, given in place or in a file. A sweep agent spells it as Python does, which is taken too."""
    source: str | bytes = text
    if not text.lstrip().startswith(("{", "[")):
        try:
            with open(text, "rb") as file:
                source = file.read()
        except OSError as error:
            raise Refused(f"{flag(name)} takes JSON or a file of JSON; {text!r}: {error.strerror}") from None
    try:
        return json.loads(source)
    except ValueError as error:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(text.strip())
        raise Refused(f"{flag(name)} {text} is not valid JSON: {error}") from None


def whole_number(name: str, text: str) -> str:
    """1e6 and 1000000.0 as 1000000."""
    with contextlib.suppress(InvalidOperation):
        if abs(number := Decimal(text)) < 2**63 and number == int(number):
            return str(int(number))
    raise Refused(f"{flag(name)} must be a whole number below 2^63, not {text!r}")


def tidy(cls: type[Flags], argv: list[str]) -> list[str]:
    """Rewrite what people and sweep agents type (--dueling=False, --buffer_size 1e6) in the form that tyro takes."""
    known, words, tidied = traits(cls), list(argv), []
    while words:
        word = words.pop(0)
        if word in ("-h", "--help"):
            return [word]
        option, equals, value = word.partition("=")
        name = option.removeprefix("--").replace("-", "_")
        negated = name not in known and bool in known.get(name.removeprefix("no_"), [])
        name = name.removeprefix("no_") if negated else name
        if name not in known or not option.startswith("--"):
            close = difflib.get_close_matches(name, known, n=1)
            raise Refused(f"{option} is not a flag; " + (f"did you mean {flag(close[0])}?" if close else "see --help"))
        if not equals and words and not words[0].startswith(("--", "-h")):
            equals, value = "=", words.pop(0)

        if bool in known[name]:
            if equals and value.lower() not in ("true", "false", "1", "0"):
                raise Refused(f"{option} takes True, False or nothing, not {value!r}")
            on = value.lower() not in ("false", "0")
            tidied.append(flag(name if on != negated else f"no_{name}"))
        elif not value:
            raise Refused(f"{option} needs a value")
        else:
            whole = int in known[name] and value != "None"
            tidied.append(f"{flag(name)}={whole_number(name, value) if whole else value}")
    return tidied


def parse(cls: type[AnyFlags], argv: list[str], defaults: dict[str, Any]) -> AnyFlags:
    """The flags in `argv`, over `defaults`, over the dataclass's own defaults."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(cls, args=tidy(cls, argv), default=cls(**defaults))
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
        unboxed = re.sub(r"\x1b\[[0-9;]*m|[╭╮╰╯│─]", " ", complaint.getvalue())
        raise Refused(" ".join(unboxed.split())) from None
