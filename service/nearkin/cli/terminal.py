"""Progress bars, tables and JSON. Users' text is never read as markup or as control codes."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import orjson

from nearkin.core import ProgressCallback, ignore_progress


def escape_control_characters(text: str) -> str:
    """Return text with its control characters written as escapes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def print_note(text: str) -> None:
    """Print a line to standard error."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_json(content: object) -> None:
    """Print indented JSON to standard output."""
    print(orjson.dumps(content, option=orjson.OPT_INDENT_2).decode())


def print_renderable(renderable: object) -> None:
    """Print anything that Rich can render."""
    from rich.console import Console

    Console(width=None if sys.stdout.isatty() else 160, highlight=False).print(renderable)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows of plain text under their headers."""
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(header, overflow="fold") for header in headers),
        box=None,
        pad_edge=False,
        show_header=any(headers),
    )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    print_renderable(table)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bars:
        task, current_step = bars.add_task("Starting", total=None), ""

        def update_progress(step: str, done: int, total: int) -> None:
            nonlocal current_step
            if step != current_step:
                current_step = step
                bars.reset(task, description=step)
            bars.update(task, completed=done, total=total)

        yield update_progress
