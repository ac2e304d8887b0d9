"""The proofs can fail: with one safeguard taken out of a copy of the package, a test catches it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.servers import ROOT

MUTATIONS = {
    "the lock": (
        "ledger/session.py",
        "for name in sorted(set(names)):",
        "for name in sorted(set(names) - {'raw[a]'}):",
        "tests/proof/test_crashes.py::test_eight_processes_that_start_one_operation_together_run_one_body[sqlite]",
    ),
    "the fence": (
        "ledger/slots.py",
        "if fence is not None and current != fence:",
        "if False:",
        "tests/engine/test_commit.py::test_a_holder_that_was_fenced_out_starts_again[sqlite]",
    ),
    "the verification on read": (
        "store/store.py",
        "yield from verified(chunks, artifact)",
        "yield from chunks",
        "tests/engine/test_outcomes.py::test_a_lost_or_damaged_artifact_is_rebuilt[sqlite-overwritten]",
    ),
    "the source's checksum in the key": (
        "model/keys.py",
        '"source": source_content(recipe.source) if recipe.source else None,',
        "",
        "tests/proof/test_state_machine.py",
    ),
}


@pytest.mark.parametrize("safeguard", MUTATIONS)
def test_taking_out_a_safeguard_fails_a_test(tmp_path, safeguard):
    file, old, new, test = MUTATIONS[safeguard]
    for folder in ("kfm_dagster", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    path = tmp_path / "kfm_dagster" / file
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "--tb=line", test],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    # An error in importing or collecting would have another exit code, or be no failed assertion.
    assert done.returncode == 1, done.stdout
    assert "assert" in done.stdout or "DID NOT RAISE" in done.stdout, done.stdout
