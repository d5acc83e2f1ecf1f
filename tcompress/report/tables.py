"""Rows of text as a plain, Markdown or CSV table."""

import csv
import io
import re
from collections.abc import Sequence

from tabulate import tabulate

Rows = Sequence[Sequence[object]]


def text_table(headings: Sequence[str], rows: Rows) -> str:
    return tabulate(rows, headings, disable_numparse=True)


def markdown_table(headings: Sequence[str], rows: Rows) -> str:
    escaped = [[re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(str(cell).split())) for cell in row] for row in rows]
    return tabulate(escaped, headings, "github", disable_numparse=True) + "\n"


def csv_table(headings: Sequence[str], rows: Rows) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows([headings, *([inert(cell) for cell in row] for row in rows)])
    return text.getvalue()
