"""Signed approvals, several at once, and taking them back."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import signing
from tests.cli.shell import outcomes, run
from tests.protection.chain import MASK, chain, deliver, key, public, write

YES = "--reason test --yes"
PARTS = """
def modest(table):
    return kfm.Verdict(False, "look at it", "hold")

@kfm.asset(partitions_def=dg.StaticPartitionsDefinition(list("abcdef")), volatile=False, {})
def parts(context):
    "Parts."
    return pd.DataFrame({{"latitude": [38.5 + ord(context.partition_key) / 1000], "longitude": [-98.51]}})
"""


def sovereign(*keys, approvals=1, mask=5):
    return f'{MASK(mask)}, sovereignty="A nation", approvers={list(keys)!r}, approvals={approvals}'


def sign_elsewhere(name, folder):
    files = sorted(map(str, Path(folder).glob("*.json")))
    command = [shutil.which("ssh-keygen"), "-q", "-Y", "sign", "-n", "kfm-approval", "-f", name, *files]
    subprocess.run(command, check=True)


@pytest.fixture
def keys():
    deliver(1, 38.512345)
    return {name: key(name) for name in ("one", "two", "stranger")}


def test_only_enough_of_the_approvers_keys_publish(keys):
    chain(sovereign(keys["one"], keys["two"], approvals=2))
    run("materialize", code=1)
    assert "needs 2 more signatures from the approvers of sites" in run(f"approve sites {YES}", code=1)
    assert "None of the signatures" in run(f"approve sites {YES} --key stranger", code=1)
    for _ in range(2):
        assert "needs 1 more signature" in run(f"approve sites {YES} --key one")
    assert public() == {}
    run("approve sites --request out")
    [statement] = [json.loads(each.read_text()) for each in Path("out").iterdir()]
    assert (statement["dataset"], statement["rules"]["mask"]["resolution"]) == ("sites", 5)
    sign_elsewhere("two", "out")
    assert run(f"approve sites {YES} --signature out --json")["checksum"] == statement["checksum"]
    assert list(public()) == ["sites"]
    assert outcomes("materialize", code=1)["layer"] == "held"
    assert "approvers of sites" in run(f"approve layer {YES}", code=1)
    run(f"approve layer {YES} --key one --key two")
    assert set(public()) == {"sites", "layer"}
    run("verify")

    deliver(2, 37.1)
    run("materialize sites", code=1)
    [signature] = Path("out").glob("*.sig")
    signature.rename("old.sig")
    assert "None of the signatures" in run(f"approve sites {YES} --signature old.sig", code=1)


def test_verify_names_an_approval_whose_signatures_do_not_hold(keys, monkeypatch):
    chain(sovereign(keys["one"]))
    run("materialize sites", code=1)
    with monkeypatch.context() as forged:
        forged.setattr(signing, "signer", lambda statement, signature, allowed: allowed[0])
        run(f"approve sites {YES} --key stranger")
    assert [each["kind"] for each in run("verify --json", code=1)["faults"]] == ["approval"]


def test_a_change_of_approvers_needs_those_who_stood(keys):
    chain(sovereign(keys["one"]))
    run("materialize sites", code=1)
    run(f"approve sites {YES} --key one")
    shown = public()
    for later in (sovereign(keys["stranger"]), MASK(5)):
        chain(later)
        assert outcomes("materialize sites", code=1) == {"sites": "held"}
        run(f"approve sites {YES} --key stranger", code=1)
        run(f"approve sites {YES}", code=1)
    chain(sovereign(keys["two"]))
    run("materialize sites", code=1)
    run(f"approve sites {YES} --key one")
    assert (outcomes("materialize sites"), public()) == ({"sites": "duplicate"}, shown)
    deliver(2, 37.1)
    run("materialize sites", code=1)
    run(f"approve sites {YES} --key one", code=1)
    run(f"approve sites {YES} --key two")
    run("verify")


def test_an_unsigned_approval_ends_when_approvers_are_named(keys):
    chain(f'{MASK(5)}, sovereignty="A nation"')
    run("materialize sites", code=1)
    run(f"approve sites {YES}")
    chain(sovereign(keys["one"]))
    assert (outcomes("materialize sites", code=1), public()) == ({"sites": "held"}, {})


def test_a_revoked_approval_takes_its_copies_down_and_its_signature_fits_no_more(keys):
    chain(f'"sensitive", approvers=[{keys["one"]!r}]')
    run("materialize", code=1)
    run("approve layer --request out")
    sign_elsewhere("one", "out")
    run(f"approve layer {YES} --signature out")
    assert list(public()) == ["layer"]
    run("approve layer --revoke --reason test")
    assert (public(), outcomes("materialize layer", code=1)) == ({}, {"layer": "held"})
    run(f"approve layer {YES} --signature out", code=1)
    run(f"approve layer {YES} --key one")
    assert list(public()) == ["layer"]


def test_a_stricter_label_and_back_again_needs_a_new_approval():
    deliver(1, 38.5)
    chain('"sensitive"')
    run("materialize", code=1)
    run(f"approve layer {YES}")
    chain('"restricted"')
    run("materialize sites")
    chain('"sensitive"')
    assert (outcomes("materialize", code=1)["layer"], public()) == ("held", {})


def test_lifting_a_takedown_needs_the_approvers(keys):
    chain(f"approvers=[{keys['one']!r}]")
    run("materialize")
    run(f"takedown sites {YES}")
    chain()
    assert "needs 1 more signature" in run("takedown sites --lift --reason test", code=1)
    chain(f"approvers=[{keys['one']!r}]")
    run("takedown sites --lift --request out")
    sign_elsewhere("one", "out")
    run("takedown sites --lift --reason test --signature out")
    run("materialize")
    assert set(public()) == {"sites", "layer"}
    run("verify")
    run(f"takedown sites {YES}")
    run("takedown sites --lift --reason test --signature out", code=1)


def test_several_partitions_are_approved_at_once():
    write(PARTS.format("gates=[modest]"))
    run("materialize --partition-range a...f", code=1)

    def approved(choice):
        return [each["slot"]["partition"] for each in run(f"approve parts {choice} {YES} --json")]

    assert approved("--partition a --partition c") == ["a", "c"]
    assert approved("--partition-range a...d") == ["b", "d"]
    assert approved("--all") == ["e", "f"]
    run(f"approve parts --all {YES}", code=1)


def test_each_partition_needs_its_own_approval_of_a_loosening():
    governance = 'governance=kfm.Governance(care_label="public", license="MIT", steward="Office", {})'
    write(PARTS.format(governance.format(MASK(5))))
    run("materialize --partition-range a...b")
    write(PARTS.format(governance.format("")))
    run("materialize", code=1)
    run(f"approve parts --partition a {YES}")
    ended = outcomes("materialize --partition-range a...c", code=1)
    assert ended == {"parts[a]": "duplicate", "parts[b]": "held", "parts[c]": "published"}
    run(f"approve parts --all {YES}")
    assert set(outcomes("materialize --partition-range a...c").values()) == {"duplicate"}


@pytest.mark.parametrize(
    "line",
    [
        "materialize --partition a --partition b",
        "purge parts --partition a --partition b --reason test",
        "rollback parts --partition a --to 1 --to=2 --reason test",
        "outbox list --sink a --sink b",
        "-f definitions.py -f other.py status",
    ],
)
def test_an_option_that_takes_one_value_refuses_a_second(line):
    write(PARTS.format(""))
    assert "was given more than once" in run(line, code=2)


@pytest.mark.parametrize(
    "given", [{"approvers": ["keys/one.pub"]}, {"approvers": "ssh-ed25519 bm90IGEga2V5"}, {"approvals": 2}]
)
def test_approvers_must_be_public_keys_and_enough(given):
    with pytest.raises(kfm.KfmError, match="approv"):
        kfm.Governance(**given)


def test_one_key_under_two_comments_is_one_approver(keys):
    with pytest.raises(kfm.KfmError, match="which is 1"):
        kfm.Governance(approvers=[keys["one"], keys["one"].strip() + " again"], approvals=2)
