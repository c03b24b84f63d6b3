"""A report as a list of sections, shown as an HTML page or in the terminal."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table

from k3train.data.prepare.page import document, table
from k3train.files import writing

STYLE = """
h1 { margin-bottom: .3em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin: 1.6em 0 .3em }
p { margin: .3em 0 .6em; color: #555; overflow-wrap: anywhere } img { display: block; margin: .8em 0 }
.table { overflow-x: auto; font-variant-numeric: tabular-nums } th, td { white-space: nowrap }
th:first-child, td:first-child { min-width: 0; overflow-wrap: normal }
.words th, .words td { text-align: left; white-space: normal }
"""


class Section(NamedTuple):
    title: str
    text: str = ""
    rows: Sequence[dict[str, str]] = ()  # a table, by column name; empty columns are not shown
    markup: str = ""  # HTML, such as plots
    words: bool = False  # the table holds sentences, not numbers

    def cells(self) -> tuple[list[str], list[list[str]]]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        header = [name for name in names if any(row.get(name) for row in self.rows)]
        return header, [[row.get(name, "") for name in header] for row in self.rows]


def html_page(title: str, sections: list[Section]) -> str:
    def body(section: Section) -> str:
        heading = f"<h2>{escape(section.title)}</h2>" if section.title else ""
        text = f"<p>{escape(section.text)}</p>" if section.text else ""
        rows = f'<div class="table{" words" * section.words}">{table(*section.cells())}</div>' if section.rows else ""
        return heading + text + rows + section.markup

    return document(title, "\n".join(map(body, sections)), STYLE)


def show(sections: list[Section]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 160
    for section in sections:
        console.print(section.title, style="bold")
        if section.text:
            console.print(section.text, soft_wrap=True)
        header, rows = section.cells()
        columns = [Column(name, overflow="fold") for name in header]
        grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            grid.add_row(*row)
        console.print(*[grid, ""] if rows else [""])


def write(file: Path, content: str | bytes) -> None:
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
