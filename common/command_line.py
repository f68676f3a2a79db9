"""From the words of a command line to a script's Args, through tyro."""

import ast
import contextlib
import dataclasses
import inspect
import io
import itertools
import re
import textwrap
from collections import defaultdict
from decimal import Decimal, InvalidOperation
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_origin

import tyro

from common.errors import UsageError
from common.flags import Flags, flag, hints, markers, presets, script_module, unknown


def describe(cls: type[Flags]) -> dict[str, tuple[str, str]]:
    """Each flag's group and help, the script's first: the comment over its paragraph, and the string under it."""
    found: dict[str, tuple[str, str]] = {}
    for base in cls.__mro__[: cls.__mro__.index(Flags) + 1]:
        source, group = textwrap.dedent(inspect.getsource(base)), "Algorithm"
        lines, (definition,) = source.splitlines(), ast.parse(source).body
        assert isinstance(definition, ast.ClassDef)
        for statement, below in itertools.pairwise([*definition.body, ast.Pass()]):
            if isinstance(statement, ast.AnnAssign):
                if heading := re.fullmatch(r"\s*# ([A-Z][A-Za-z ]{0,30})", lines[statement.lineno - 2]):
                    group = heading[1]
                text = str(ast.literal_eval(below.value)) if isinstance(below, ast.Expr) else ""
                found.setdefault(ast.unparse(statement.target), (group, text))
    return {name: about for name, about in found.items() if name in hints(cls)}


def grouped(defaults: Flags) -> type:
    """A dataclass of dataclasses, which tyro shows as groups of flags."""
    cls, groups = type(defaults), defaultdict(list)
    for name, (group, text) in describe(cls).items():
        hint: Any = Literal[tuple(presets(cls))] if name == "preset" else hints(cls)[name]
        hint = Annotated[hint, tyro.conf.DisallowNone] if bool in markers(hint) else hint
        hint = Annotated[hint, tyro.conf.arg(help=text, prefix_name=False)]
        default = dataclasses.field(default_factory=lambda name=name: getattr(defaults, name))  # type: ignore[misc]
        groups[group.lower().replace(" ", "_")].append((name, hint, default))
    classes = {name: dataclasses.make_dataclass(name, members) for name, members in groups.items()}
    unexplained = tyro.conf.arg(help="")
    return dataclasses.make_dataclass(
        "Groups", [(name, Annotated[kind, unexplained]) for name, kind in classes.items()]
    )


def whole_number(name: str, text: str) -> str:
    """1e6 and 1000000.0 as 1000000."""
    with contextlib.suppress(InvalidOperation):
        if abs(number := Decimal(text)) < 2**63 and number == int(number):
            return str(int(number))
    raise UsageError(f"{flag(name)} must be a whole number below 2^63, not {text!r}")


def tidy(cls: type[Flags], argv: list[str]) -> dict[str, list[str]]:
    """What people and sweep agents type (--dueling=False, --buffer_size 1e6), by flag, in the form that tyro takes."""
    known, words, tidied = hints(cls), list(argv), {}
    while words:
        option, equals, value = words.pop(0).partition("=")
        values = [value] if equals else []
        while words and not words[0].startswith("--"):
            values.append(words.pop(0))
        name = option.removeprefix("--").replace("-", "_")
        negated = name not in known and bool in markers(known.get(name.removeprefix("no_")))
        name = name.removeprefix("no_") if negated else name
        if name.partition(".")[0] not in known or not option.startswith("--"):
            raise unknown(cls, name, option)

        kinds = markers(known.get(name))
        if "." in name or any(get_origin(kind) not in (None, Annotated, Literal, Union, UnionType) for kind in kinds):
            if listed := re.fullmatch(r"\[(.*)\]", " ".join(values)):  # a sweep agent writes a list as Python does
                values = [item.strip(" '\"") for item in listed[1].split(",") if item.strip()]
            tidied[name] = [flag(name), *values]
        elif len(values) > 1:
            raise UsageError(f"{option} takes one value, and {values[1]} is not a flag; see --help")
        elif bool in kinds:
            if (word := "".join(values).lower() or "true") not in ("true", "false", "1", "0"):
                raise UsageError(f"{option} takes True, False or nothing, not {values[0]!r}")
            tidied[name] = [flag(name if (word in ("true", "1")) != negated else f"no_{name}")]
        elif not any(values):
            raise UsageError(f"{option} needs a value")
        else:
            whole = int in kinds and float not in kinds and str not in kinds and values[0] != "None"
            tidied[name] = [f"{flag(name)}={whole_number(name, values[0]) if whole else values[0]}"]
    return tidied


def parse[Args: Flags](cls: type[Args], argv: list[str]) -> Args:
    """The Args that has these flags as given. --help shows the values of the preset that comes with it."""
    wants_help = ["--help"] if {"-h", "--help"} & set(argv) else []
    given = tidy(cls, [word for word in argv if word not in ("-h", "--help")])
    defaults = cls(preset=given["preset"][0].partition("=")[2]) if "preset" in given else cls()
    description = (script_module(cls).__doc__ or "").partition("\n")[0]
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            words = [*wants_help, *itertools.chain(*given.values())]
            groups: Any = tyro.cli(grouped(defaults), args=words, description=description)
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
        unboxed = re.sub(r"\x1b\[[0-9;]*m|[╭╮╰╯│─]", " ", complaint.getvalue())
        raise UsageError(" ".join(unboxed.split())) from None
    names = {name.partition(".")[0] for name in given}
    return cls(
        **{name: value for group in vars(groups).values() for name, value in vars(group).items() if name in names}
    )
