"""The `kfm` command. Exit codes: 0 for fine, 1 if the thing checked is wrong, 2 for bad usage."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from kfm_dagster.cli import collector
from kfm_dagster.cli.commands import BY_TASK, MODULES
from kfm_dagster.model.errors import KfmError, UsageError

_OWN_PROCESS = object()


def _refuse_repeats(
    ctx: click.Context, command: click.Command, args: list[str], *, below: bool = True
) -> None:
    """Click keeps only the last value of an option that is given twice."""
    own = command.context_class(command, parent=ctx)
    try:
        _, rest, order = command.make_parser(own).parse_args(list(args))
    except click.UsageError:
        return
    for each in command.params:
        if isinstance(each, click.Option) and not (each.multiple or each.is_flag) and order.count(each) > 1:
            raise click.UsageError(f"{each.opts[-1]} was given more than once, and takes one value.")
    if below and rest and isinstance(command, click.Group) and (inner := command.get_command(own, rest[0])):
        _refuse_repeats(own, inner, rest[1:])


@contextmanager
def _on_branch(name: str) -> Iterator[None]:
    """By the variable, so that every manager that the definitions or a body make is on the branch too."""
    before, os.environ["KFM_BRANCH"] = os.environ.get("KFM_BRANCH"), name
    try:
        yield
    finally:
        del os.environ["KFM_BRANCH"]
        os.environ.update({} if before is None else {"KFM_BRANCH": before})


class _Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as a program of its own. A test calls `main` instead, and its process is left as it is."""
        return self.main(*args, **kwargs, obj=_OWN_PROCESS)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, MODULES))
        for task, commands in BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), line) for name, (_, line) in commands.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        command: click.Command = getattr(
            import_module(f"kfm_dagster.cli.{MODULES[cmd_name]}"), f"{cmd_name}_command"
        )
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        from kfm_dagster.model.text import is_unicode

        for each in args:
            if not is_unicode(each):
                raise UsageError(f"The argument {os.fsencode(each)!r} is not UTF-8.")
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(ctx, command, rest)
        return name, command, rest

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _refuse_repeats(ctx, self, args, below=False)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.obj is _OWN_PROCESS:
            with collector.lasting():
                import_module("kfm_dagster.cli.workspace")
        from kfm_dagster.cli.output import printable

        try:
            return super().invoke(ctx)
        except (KfmError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            message = (
                f"{error.filename}: {error.strerror}."
                if isinstance(error, OSError) and error.filename
                else str(error)
            )
            click.echo(f"Error: {printable(message)}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except Exception as error:
            if not any(each.__module__ == "botocore.exceptions" for each in type(error).__mro__):
                raise
            # The library's own message can quote a URL with its credentials.
            reply = getattr(error, "response", None)
            code = reply.get("Error", {}).get("Code") if isinstance(reply, dict) else None
            message = f"A request to AWS failed with {code or type(error).__name__}. Check with: kfm doctor"
            raise click.ClickException(printable(message)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-f",
    "--file",
    type=click.Path(path_type=Path),
    help=(
        "The Python file with your Definitions, or a file or folder of Airflow DAGs. "
        "Default: definitions.py, here or in your dg project."
    ),
)
@click.option("--branch", metavar="NAME", help="Work on this branch, and only read production.")
@click.version_option(package_name="kfm-dagster")
@click.pass_context
def main(ctx: click.Context, file: Path | None, branch: str | None) -> None:
    """Run, inspect and govern Dagster assets and Airflow tasks that are safe to run twice."""
    from dagster import BetaWarning

    from kfm_dagster.cli.workspace import Workspace

    warnings.filterwarnings("ignore", category=BetaWarning)
    if branch is not None:
        from kfm_dagster.engine.branches.places import checked

        ctx.with_resource(_on_branch(checked(branch)))
    ctx.obj = Workspace(file, ctx)
