"""Terminal output. All strings are wrapped in `Text`, so that none is parsed as markup."""

import contextlib
from collections.abc import Callable, Iterator

import rich.table
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from anchorcore.cli.tables import Table, escape_unprintable


def print_text(text: str = "", style: str = "") -> None:
    """Print a paragraph of results."""
    Console().print(Text(text, style))


def print_verbatim(text: str) -> None:
    """Print text to be copied or parsed, with no wrapping or color."""
    print(text.rstrip("\n"))


def print_diagnostic(kind: str, message: object) -> None:
    """Print an error or a note to standard error, without wrapping, so that paths can be copied."""
    label = Text(f"{kind}: ", "bold red" if kind == "error" else "yellow")
    Console(stderr=True).print(Text.assemble(label, escape_unprintable(message)), soft_wrap=True)


def print_table(table: Table) -> None:
    """Print a table, unless it has no rows. Names wrap in a narrow terminal, numbers do not."""
    if not table.rows:
        return
    rich_table = rich.table.Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        show_header=any(table.header),
        header_style="",
    )
    rich_table.add_column(Text(table.header[0]), overflow="fold")
    for heading in table.header[1:]:
        rich_table.add_column(Text(heading), justify="right", no_wrap=True)
    for row in table.rows:
        rich_table.add_row(*map(Text, row))
    print_text()
    print_text(table.title, "bold")
    Console().print(rich_table)
    if table.footnote:
        print_text(table.footnote, "dim")


@contextlib.contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on standard error, if that is a terminal, and remove it afterwards."""
    console = Console(stderr=True)
    columns = description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
