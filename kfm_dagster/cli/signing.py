"""The options by which approvers sign a decision, here or on another machine."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from kfm_dagster.cli.output import print_json, say
from kfm_dagster.engine.admin.signing import Request, Signing
from kfm_dagster.governance.signatures import MOST_BYTES, NAMESPACE
from kfm_dagster.model.errors import Refused, UsageError


def options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--request",
            type=click.Path(file_okay=False, path_type=Path),
            metavar="DIR",
            help="Only write what the approvers must sign.",
        ),
        click.option(
            "--signature",
            "signatures",
            type=click.Path(exists=True, path_type=Path),
            multiple=True,
            help="A signature that was made elsewhere, or a folder of .sig files. It may be repeated.",
        ),
        click.option(
            "--key",
            "keys",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            multiple=True,
            help="An approver's SSH key to sign with. It may be repeated.",
        ),
    ):
        command = option(command)
    return command


def read(keys: Sequence[Path], signatures: Sequence[Path]) -> Signing:
    files = [
        file for each in signatures for file in (sorted(each.rglob("*.sig")) if each.is_dir() else [each])
    ]
    return Signing(keys, {str(each): _signature(each) for each in files})


def _signature(file: Path) -> str:
    text = file.read_text(encoding="utf-8-sig", errors="replace") if file.stat().st_size <= MOST_BYTES else ""
    if not text.strip().startswith("-----BEGIN SSH SIGNATURE-----"):
        raise UsageError(
            f"{file} is not an SSH signature. Give the .sig file that ssh-keygen wrote, as it is."
        )
    return text.strip() + "\n"


def write(requests: Sequence[Request], folder: Path | None, as_json: bool) -> None:
    assert folder
    if unsigned := next((each for each in requests if not each.quorums), None):
        raise Refused(f"{unsigned.slot.dataset} has no approvers, so there is nothing to sign.")
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / each.file_name for each in requests]
    for path, request in zip(paths, requests, strict=True):
        path.write_bytes(request.statement.encode())
    if as_json:
        print_json({"requests": paths})
        return
    say("Each approver reads the files, and signs them unchanged:")
    say(f"  ssh-keygen -Y sign -n {NAMESPACE} -f KEY {shlex.join(map(str, paths))}")
    say("Then repeat this command with --signature and the .sig files, in place of --request.")
