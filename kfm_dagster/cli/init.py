"""`kfm init`."""

from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.model.errors import UsageError

_STARTER = Path(__file__).with_name("starter")


@click.command("init")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@options.as_json
def init_command(folder: Path, as_json: bool) -> None:
    """Start a small working project, here or in DIR.

    If any of its files is there already, nothing is written.
    """
    files = {
        folder / each.relative_to(_STARTER).with_suffix(""): each for each in sorted(_STARTER.rglob("*.tmpl"))
    }
    if taken := [str(path) for path in files if path.exists() or path.is_symlink()]:
        raise UsageError(
            f"Nothing was written, since there is already {', '.join(taken)}. Name a new folder: kfm init DIR"
        )
    for parent in {path.parent for path in files}:
        parent.mkdir(parents=True, exist_ok=True)
    for path, template in files.items():
        with path.open("xb") as file:
            file.write(template.read_bytes())
    if as_json:
        print_json(list(files))
        return
    for path in files:
        say(f"Wrote {path}")
    say("\nNext, in that folder: kfm materialize")
