"""The commands that read traces. Each imports its work when it is called."""

from typing import Annotated

import typer

from stepwise.cli.arguments import AsJson

app = typer.Typer(rich_markup_mode=None)


@app.command()
def show(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN|FILE]", help="A run's id, its start, or a trace file. Default: the latest."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where a run's time went."""
    from stepwise.cli.viewer.show import show_command

    show_command(run, as_json)
