"""The commands in the runbooks, as they are written there."""

import re
import shlex
import subprocess
from pathlib import Path

from click.testing import CliRunner

from kfm_dagster.cli.main import main
from tests.cli.shell import outcomes, run
from tests.protection.chain import MASK, chain, deliver, key, public
from tests.protection.test_authority import sovereign
from tests.protection.test_copies import A, B, two_versions
from tests.servers import ROOT


def blocks(heading):
    section = (ROOT / "docs/runbooks.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"(?s)```sh\n(.*?)```", section)


def follow(block):
    for line in block.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "kfm":
            done = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert done.exit_code == 0, (line, done.output)
        else:
            subprocess.run(line, shell=True, check=True)


def test_a_leak():
    stop, go_on = blocks("Stop a leak")
    two_versions()
    follow(stop)
    assert public() == {}
    chain(MASK(5))
    follow(go_on)
    [cells] = public()["layer"]
    assert not {A, B} & set(cells)


def test_a_withdrawal_of_consent():
    one_site, all_sites = blocks("Withdraw consent")
    two_versions()
    deliver(3, B)
    follow(one_site)
    assert public() == {"sites": [[B]], "layer": [[B]]}
    assert not [
        each for each in Path("home").rglob("*") if each.is_file() and str(A).encode() in each.read_bytes()
    ]
    follow(all_sites)
    assert (public(), list(Path("home/store/private").glob("artifacts/*/*"))) == ({}, [])


def test_a_change_of_approvers():
    here, elsewhere = blocks("Change the approvers")
    elder, clerk, successor = map(key, ("elder", "clerk", "successor"))
    deliver(1, A)
    chain(sovereign(elder, clerk, approvals=2))
    run("materialize sites", code=1)
    run("approve sites --key elder --key clerk --reason test --yes")
    chain(sovereign(successor))
    assert outcomes("materialize sites", code=1) == {"sites": "held"}
    follow(here)
    assert outcomes("materialize sites", code=1) == {"sites": "held"}
    follow(elsewhere)
    deliver(2, 37.1)
    run("materialize sites", code=1)
    run("approve sites --key successor --reason test --yes")
    run("verify")
