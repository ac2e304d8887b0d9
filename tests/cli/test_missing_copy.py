import shutil

from tests.cli import shell


def test_materialize_names_a_missing_public_copy_of_a_slot_that_needs_no_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell.define("""
    @kfm.asset(volatile=False, governance=kfm.Governance(care_label="public", license="MIT", steward="Us"))
    def count():
        "Synthetic."
        return 1
    """)
    shell.run("materialize")
    assert "missing" not in shell.run("materialize")
    shutil.rmtree("home/store/public/data")
    assert "The public copy is missing. Make it again with: kfm verify --repair" in shell.run("materialize")
