"""An operator who pastes the report's commands, for the datasets of the state machine."""

import shlex

from click.testing import CliRunner

from kfm_dagster.cli.main import main
from kfm_dagster.model.commands import as_called

DEFINITIONS = """
import dagster as dg, kfm_dagster as kfm
from tests.proof.test_state_machine import gate

@kfm.asset(
    source=kfm.Source({folder!r} + "/v{{revision}}"),
    gates=[gate],
    governance=kfm.Governance(care_label={label!r}, license="MIT", steward="Data office"),
)
def d(step: kfm.Step):
    "A number."

@kfm.asset
def e(d): ...

@kfm.asset
def loader(d) -> None: ...

@kfm.asset(deps=[loader], volatile=False)
def sum(): ...

io_manager = kfm.IdempotentIOManager(home={folder!r} + "/home")
defs = dg.Definitions(assets=[d, e, loader, sum], resources={{"io_manager": io_manager}})
"""


def paste(command, folder, label):
    """Runs the command, which must succeed, and gives its verb."""
    file = folder / f"{label} definitions.py"
    if not file.exists():
        file.write_text(DEFINITIONS.format(folder=str(folder), label=label))
    program, *arguments = shlex.split(as_called(command, ["-f", str(file)], main.list_commands(None)))
    done = CliRunner().invoke(main, arguments, input="y\n", catch_exceptions=False)
    assert (program, done.exit_code) == ("kfm", 0), (command, done.output)
    return arguments[2]
