"""The command that sets runs side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text


def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="The folders of runs or of sweeps.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path(
        "comparison.html"
    ),
) -> None:
    """Compare runs: their scores, their cost and who must be trusted."""
    from secagg.reports.pages import write_comparison_report

    show_comparison(folders)
    print(f"wrote {write_comparison_report(folders, out)}")


def show_comparison(folders: Sequence[Path]) -> None:
    from secagg.reports.comparison import read_groups
    from secagg.reports.figures import ComparisonTable

    comparison, console = ComparisonTable.of(read_groups(folders)), Console()

    def text(words: str, style: str = "") -> Text:
        # `Text` is never read as markup. A terminal that is not UTF-8 gets stand-ins, not a crash.
        return Text(words.encode(console.encoding, "replace").decode(console.encoding), style)

    # Two tables, because one would not fit in 80 columns.
    results, trust = Table(box=None, pad_edge=False), Table(box=None, pad_edge=False)
    for table in (results, trust):
        table.add_column(text("set-up"), overflow="fold")
    for column in comparison.columns:
        results.add_column(text("\n".join(column.rsplit(" ", 1))), justify="right", overflow="fold")
    trust.add_column(text("who must be trusted"), overflow="fold")
    for row in comparison.rows:
        name = [text(row.name, "bold")]
        if row.unprotected:
            name.append(text("unprotected", "yellow"))
        if row.troubles:
            name.append(text(row.completed, "red"))
        cells = [text(f"{cell.value}\n{cell.spread}".strip()) for cell in row.cells]
        results.add_row(Text("\n").join(name), *cells)
        trust.add_row(name[0], text(row.trusted.replace("; ", "\n")))
    console.print(results)
    console.print(text(comparison.key, "dim"), end="\n\n")
    console.print(trust)
    for row in comparison.rows:
        for trouble in row.troubles:
            console.print(text(f"{row.name}: {trouble}", "red"))
    if comparison.warning:
        console.print(text(comparison.warning, "yellow"))
