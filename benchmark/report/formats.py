"""Tables as Markdown, LaTeX and CSV. In each of them, a user's text stays text."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pylatexenc.latexencode import unicode_to_latex


class Table(NamedTuple):
    title: str
    caption: str
    rows: list[list[str]]  # the first is the header
    text_columns: int = 1  # on the left; the others hold numbers


class Bold(str):
    """A cell to set in bold."""


def number_format(values: Iterable[float]) -> Callable[[float], str]:
    """One number of decimals for figures that are compared: three digits of the largest, and one of the smallest."""
    sizes = [abs(value) for value in values if value] or [1.0]
    largest = max(sizes)
    smallest = min(size for size in sizes if size > largest / 1e7)  # anything less is an error of rounding
    decimals = max(int(largest < 1000), 2 - math.floor(math.log10(largest)), -math.floor(math.log10(smallest)))
    return f"{{:z,.{decimals}f}}".format


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    """A character that LaTeX has no command for is written as its code, such as U+65E5, so that the file compiles."""
    escaped = unicode_to_latex(" ".join(text.split()), unknown_char_policy="unihex", unknown_char_warning=False)
    escaped = escaped.replace("|", r"\textbar{}").replace("`", r"\textasciigrave{}")
    escaped = re.sub(r"(?<![^\s\[])-(?=\d)", r"\\textminus{}", escaped)
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def markdown(table: Table) -> str:
    def cell(text: str) -> str:
        return f"**{markdown_text(text)}**" if isinstance(text, Bold) else markdown_text(text)

    header, *rows = (f"| {' | '.join(map(cell, row))} |" for row in table.rows)
    rule = "|---" * table.text_columns + "|---:" * (len(table.rows[0]) - table.text_columns) + "|"
    return "\n".join([f"## {table.title}", "", markdown_text(table.caption), "", header, rule, *rows, ""])


def latex(table: Table) -> str:
    """It needs the packages booktabs and longtable: 57 games do not fit on a page."""

    def cell(text: str) -> str:
        # Without the braces, a row that starts with [ or * would be read as part of the line break before it.
        return r"\textbf" * isinstance(text, Bold) + f"{{{latex_text(text)}}}"

    header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in table.rows)
    columns = "l" * table.text_columns + "r" * (len(table.rows[0]) - table.text_columns)
    top = [r"\toprule", header, r"\midrule"]
    head = [rf"\caption{{{latex_text(table.caption)}}} \\", *top, r"\endfirsthead", *top, r"\endhead"]
    return "\n".join([rf"\begin{{longtable}}{{{columns}}}", *head, *rows, r"\bottomrule", r"\end{longtable}", ""])


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()
