"""The commands and their help. Each imports its work when it is called, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from stepwise.cli import jobs, pools, viewer
from stepwise.cli.arguments import INPUT, AsJson, ConfigFile, ContextFile, Target

app = typer.Typer(
    help="See where a LangGraph run's time went, and run its independent work at once.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can print local variables, keys included
    rich_markup_mode=None,
)

for group in (viewer, jobs, pools):
    app.add_typer(group.app)


@app.command()
def demo(
    local: Annotated[bool, typer.Option("--local", help="Use a real small model, on llama-server.")] = False,
    model: Annotated[str | None, typer.Option(help="Another model for --local, as for serve.")] = None,
) -> None:
    """Run a support agent plain, then wrapped. Needs no key."""
    from stepwise.cli.demo.command import demo_command
    from stepwise.cli.demo.local import local_demo_command

    raise typer.Exit(local_demo_command(model) if local or model else demo_command())


@app.command()
def explain(
    target: Target,
    input_file: Annotated[Path | None, INPUT] = None,
    config_file: ConfigFile = None,
    context_file: ContextFile = None,
    as_json: AsJson = False,
) -> None:
    """Say what would start early, what cannot, and why."""
    from stepwise.cli.explain import explain_command

    explain_command(target, input_file, as_json, config_file=config_file, context_file=context_file)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to it.")] = None,
) -> None:
    """Run a script with every graph that it compiles wrapped."""
    from stepwise.cli.run import run_command

    run_command(script, arguments or [])


@app.command()
def compare(
    target: Target,
    input_file: Annotated[Path, INPUT],
    config_file: ConfigFile = None,
    context_file: ContextFile = None,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the recording, for check --replay.")] = None,
    warm_up: Annotated[int, typer.Option(min=0, max=100, metavar="N", help="Replays before each timed run.")] = 0,
    live: Annotated[bool, typer.Option("--live", help="Replay nothing: send and pay for every request twice.")] = False,
    as_json: AsJson = False,
    speculate: Annotated[bool, typer.Option("--speculate", help="Wrap with speculate=True.")] = False,
    use_async: Annotated[bool, typer.Option("--async", help="Use ainvoke even if no step is async.")] = False,
    stream: Annotated[bool, typer.Option("--stream", help="Stream the tokens, as a chat service does.")] = False,
) -> None:
    """Run a graph plain and wrapped, and compare the two.

    Prints both times and any difference in the results, and exits with 1 if there is one.

    The plain run is real. Its HTTP requests are recorded and replayed for the wrapped run, so none is sent twice.
    Any other side effect, such as on a file or a database, happens in each run.
    """
    from stepwise.cli.compare import CompareOptions, compare_command

    asked = CompareOptions(
        target=target,
        input_file=input_file,
        config_file=config_file,
        context_file=context_file,
        record=record,
        warm_up=warm_up,
        live=live,
        speculate=speculate,
        use_async=use_async,
        stream=stream,
    )
    raise typer.Exit(compare_command(asked, as_json))


@app.command()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A .gguf file, or owner/repository[:QUANT].")],
    flags: Annotated[list[str] | None, typer.Argument(metavar="[-- FLAGS]", help="For llama-server.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 takes a free one.")] = 8080,
    slots: Annotated[int, typer.Option(min=1, max=256, help="Calls served at once.")] = 4,
    context: Annotated[int, typer.Option(min=256, max=2**22, help="Tokens for each slot.")] = 4096,
) -> None:
    """Run a local model on llama-server, set up for prefix reuse."""
    from stepwise.cli.serve import serve_command

    serve_command(model, port, slots, context, flags or [])


@app.command()
def status(
    as_json: AsJson = False,
    once: Annotated[bool, typer.Option("--once", help="Print it once, in place of the live view.")] = False,
) -> None:
    """Show each endpoint's load, queues and refusals."""
    from stepwise.cli.status import status_command

    status_command(as_json, once)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the settings, endpoints, GPU and prefix reuse."""
    from stepwise.cli.doctor import doctor_command

    raise typer.Exit(doctor_command(as_json))


@app.command()
def plugins(as_json: AsJson = False) -> None:
    """List the plugins, and name any that failed to load."""
    from stepwise.cli.plugins import plugins_command

    raise typer.Exit(plugins_command(as_json))


cache = typer.Typer(rich_markup_mode=None)
app.add_typer(cache, name="cache")


@cache.callback(invoke_without_command=True)
def list_cache(context: typer.Context, as_json: AsJson = False) -> None:
    """Show or clear what is kept across runs."""
    from stepwise.cli.cache import list_command

    if context.invoked_subcommand is None:
        list_command(as_json)


@cache.command()
def clear(tenant: Annotated[str | None, typer.Option(help="Only this tenant's reads.")] = None) -> None:
    """Remove cached retrievals, embeddings and prefixes."""
    from stepwise.cli.cache import clear_command

    clear_command(tenant)
