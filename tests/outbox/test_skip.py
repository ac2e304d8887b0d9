import json

import jsonschema
import pytest

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.purge import purge
from kfm_dagster.engine.admin.skipping import skip
from kfm_dagster.engine.core import Engine
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.records import Slot
from tests.cli import shell
from tests.lab import write_definitions
from tests.outbox.sending import Recorder, holding_back, publish, raising, roll_back, rows, states
from tests.servers import ROOT

ASKED, SLOT = Asked("tests", "The receiver cannot take it."), Slot("storms")

TAKING_BACK = {
    "stricter label": lambda engine, head: publish(engine, {"n": 2}, label="restricted"),
    "new bytes under a stricter label": lambda engine, head: publish(engine, {"n": 3}, label="restricted"),
    "rollback": lambda engine, head: roll_back(engine),
    "purge": lambda engine, head: purge(engine, SLOT, [head.artifact.checksum], {}, ASKED),
}


def test_the_command_skips_one_entry_delivers_the_rest_and_leaves_an_audit_record(
    lab, ledger_url, monkeypatch
):
    monkeypatch.setenv("KFM_LEDGER_URL", ledger_url)
    monkeypatch.setenv("KFM_ACTOR", "ann")
    write_definitions(
        lab.folder,
        """
        import dagster as dg
        import kfm_dagster as kfm
        from tests.outbox.sending import Recorder, raising

        sinks = [Recorder(before=raising(ValueError(), ("a", 1))), Recorder("other")]
        defs = dg.Definitions(resources={"io_manager": kfm.IdempotentIOManager(home="home", sinks=sinks)})
        """,
    )
    engine = Engine(home=lab.engine.home, ledger_url=ledger_url, sinks=[Recorder(), Recorder("other")])
    for value in (1, 2):
        publish(holding_back(engine), value, "a")
    line = "outbox skip mine storms --partition a"
    assert "has not refused" in shell.run(f"{line} --reason malformed", code=1)
    assert "kfm outbox skip" in shell.run("outbox drain", code=1)
    shell.run(line, code=2)

    skipped = shell.run(f"{line} --reason malformed --json")["skipped"]
    assert skipped["payload"]["sequence"] == 1
    assert [row.announcement().payload["sequence"] for row in rows(engine, "mine", ["dispatched"])] == [2]
    assert states(engine, "other") == [("dispatched", 1)] * 2
    [record] = shell.run("audit --json")
    jsonschema.validate(record, json.loads((ROOT / "kfm_dagster/schemas/audit.json").read_text()))
    said = [record[name] for name in ("action", "who", "reason", "subject", "partition")]
    assert said == ["skip", "ann", "malformed", f"mine {skipped['outbox_id']}", "a"]
    assert "owes mine nothing" in shell.run(f"{line} --reason again", code=1)
    for command in ("outbox drain", "verify"):
        shell.run(command)


@pytest.mark.parametrize("change", TAKING_BACK)
def test_an_announcement_that_takes_data_back_is_never_skipped(tmp_path, change):
    sink = Recorder()
    engine = Engine(home=tmp_path, sinks=[sink])
    publish(engine, {"n": 1}, label="public")
    sink.before = raising(ValueError())
    TAKING_BACK[change](engine, publish(engine, {"n": 2}, label="public"))
    assert skip(engine, "mine", SLOT, ASKED).announcement().payload["sequence"] == 2
    with pytest.raises(Refused, match="never skipped"):
        skip(engine, "mine", SLOT, ASKED)
    assert [(row.status, row.attempt) for row in rows(engine, "mine") if row.slot == SLOT][1] == ("failed", 1)
