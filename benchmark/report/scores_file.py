"""--scores: other libraries' scores, as people save them from spreadsheets. What could be misread is refused."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmark.games import atari_game, game_named, suggest_game
from benchmark.report.variants import Variant
from common.errors import UsageError

COLUMNS = ("algorithm", "game", "seed", "score")
SEPARATORS = ",;\t|"


class Row(NamedTuple):
    where: str  # the file and line, for messages
    algorithm: str
    game: str
    seed: str
    score: str


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def read_rows(path: Path) -> tuple[list[Row], str]:
    """The rows below the header, and the separator: the one that splits some line into the four column names."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for separator in SEPARATORS:
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            lines = ((f"--scores {path}, line {reader.line_num}", list(map(tidy, cells))) for cells in reader)
            for where, cells in lines:
                if set(COLUMNS) <= set(header := [cell.lower() for cell in cells]):
                    if twice := [name for name in COLUMNS if header.count(name) > 1]:
                        raise UsageError(f"{where}: there are two columns named {twice[0]}; rename one")
                    return [pick_cells(*line, header) for line in lines if any(line[1])], separator
    except OSError as error:
        raise UsageError(f"--scores {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError, csv.Error:
        raise UsageError(f'--scores {path} is not a table in UTF-8 text; save it as "CSV UTF-8"') from None
    raise UsageError(f'--scores {path} has no row that names the columns {", ".join(COLUMNS)}; it must be "CSV UTF-8"')


def pick_cells(where: str, cells: list[str], header: list[str]) -> Row:
    last_named = max(index for index, name in enumerate(header) if name)
    if len(cells) > len(header) or any(cells[last_named + 1 :]):
        raise UsageError(f"{where} has more cells than the header; put a number or name with a separator in quotes")
    named = dict(zip(header, cells, strict=False))
    if empty := [name for name in COLUMNS if not named.get(name)]:
        raise UsageError(f"{where} has no {' or '.join(empty)}; fill that in, or remove the row")
    return Row(where, *(named[name] for name in COLUMNS))


def number(text: str, decimal_mark: str) -> float | None:
    """The value of `text` with this decimal mark, if it has one. Thousands may be set apart in the usual ways."""
    mark, thousands = re.escape(decimal_mark), "[ '\u2019" + ("," if decimal_mark == "." else ".") + "]"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+"
    text = text.replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(rf"[+-]?(?:(?:{whole})(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?", text):
        return None
    value = float(re.sub(thousands, "", text).replace(decimal_mark, "."))
    return value if math.isfinite(value) else None


def read_numbers(rows: list[Row], separator: str) -> list[float]:
    """The scores, with the one decimal mark that suits them all."""
    marks = {".", ","}
    for row in rows:
        if not (suitable := {mark for mark in ".," if number(row.score, mark) is not None}):
            raise UsageError(f"{row.where}: the score {row.score!r} is not a number; write it as in -1234.5")
        if not (marks := marks & suitable):
            raise UsageError(f"{row.where}: the score {row.score!r} has another decimal mark than those above it")
    for row in rows if len(marks) > 1 else []:
        plain_csv = separator == "," and "," not in row.score
        if not plain_csv and (point := number(row.score, ".")) != (comma := number(row.score, ",")):
            raise UsageError(
                f"{row.where}: the score {row.score!r} could be {point:g} or {comma:g}; "
                "save the scores without thousands separators, and with other than three decimals"
            )
    return [number(row.score, "." if "." in marks else ",") or 0.0 for row in rows]


def read_game(row: Row, tasks: Collection[str]) -> str:
    """One of the runs' tasks, an Atari game in any spelling, or the id of another environment."""
    if same := [task for task in tasks if task.casefold() == row.game.casefold()]:
        return same[0]
    if game := game_named(re.sub(r"^(ale_py:)?ale/|(noframeskip|deterministic)?-v[045]$", "", row.game.lower())):
        return game
    if re.search(r"-v\d+$", row.game) and not atari_game(row.game):
        return row.game
    cure = suggest_game(row.game, "give an environment id such as CartPole-v1, or remove the row")
    raise UsageError(f"{row.where}: {row.game!r} is no Atari game, and no task of the runs; {cure}")


def read_variants(paths: Sequence[Path], ours: list[Variant]) -> list[Variant]:
    """A variant for each algorithm in the files."""
    tasks = sorted({game for variant in ours for game in variant.games})
    variants: dict[str, Variant] = {}
    for path in paths:
        rows, separator = read_rows(path.expanduser())
        if not rows:
            raise UsageError(f"--scores {path} has no rows below its header")
        for row, score in zip(rows, read_numbers(rows, separator), strict=True):
            name, game = row.algorithm, read_game(row, tasks)
            variant = variants.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), Variant(name))
            if any(unicodedata.category(character) == "Cc" for character in name):
                raise UsageError(f"{row.where}: the algorithm {name!r} has a control character; remove it")
            if variant.name != name:
                raise UsageError(f"{row.where}: {name!r} is spelt {variant.name!r} above; use one spelling")
            if name in (variant.name for variant in ours):
                raise UsageError(f"{row.where}: {name!r} is also a label of the runs; rename it in the file")
            if not (whole := re.fullmatch(r"(\d{1,20})(?:[.,]0{1,2})?", row.seed)):
                raise UsageError(f"{row.where}: the seed {row.seed!r} is not a whole number")
            seeds, seed = variant.scores.setdefault(game, {}), int(whole[1])
            if seed in seeds:
                raise UsageError(f"{row.where}: {name} has a second score for {game}, seed {seed}; keep one")
            seeds[seed] = score
    return list(variants.values())
