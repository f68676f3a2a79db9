"""Tables as Markdown, LaTeX and CSV. In each of them, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pylatexenc.latexencode import unicode_to_latex


class Table(NamedTuple):
    title: str
    caption: str
    rows: list[list[str]]  # the first is the header
    text_columns: int = 1  # on the left; the others hold numbers


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    """A character that LaTeX has no command for is written as its code, such as U+65E5, so that the file compiles."""
    escaped = unicode_to_latex(" ".join(text.split()), unknown_char_policy="unihex", unknown_char_warning=False)
    escaped = escaped.replace("|", r"\textbar{}").replace("`", r"\textasciigrave{}")
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in table.rows)
    rule = "|---" * table.text_columns + "|---:" * (len(table.rows[0]) - table.text_columns) + "|"
    return "\n".join([f"## {table.title}", "", markdown_text(table.caption), "", header, rule, *rows, ""])


def latex(table: Table) -> str:
    """It needs the packages booktabs and longtable: 57 games do not fit on a page."""
    # Without the braces, a row that starts with [ or * would be read as part of the line break before it.
    header, *rows = (" & ".join(f"{{{latex_text(cell)}}}" for cell in row) + r" \\" for row in table.rows)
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
