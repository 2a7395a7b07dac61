"""The commands for durable jobs. Each imports its work when it is called."""

import typer

app = typer.Typer(rich_markup_mode=None)
