import json

from kfm_dagster.ledger import journal
from kfm_dagster.model.names import path_segment
from kfm_dagster.outbox.mirror import Mirror, key_file
from tests.maintenance import pipeline


def test_the_wal_holds_each_entrys_exact_text_by_pipeline_and_repeats_change_nothing(tmp_path, store_url):
    lab = pipeline(tmp_path, store_url=store_url)
    lab.run("één")
    private = lab.engine.store.private

    def stored():
        return {b.key: private.read(b.key) for each in ("provenance/", "keys/") for b in private.list(each)}

    before = stored()
    with lab.engine.session() as session:
        entries = [each for each in journal.entries(session) if each.entry.slot.dataset]
        for name in ("Storm Data", "sums"):
            _, key = [each for each in before if each.startswith(f"provenance/wal/{path_segment(name)}/")]
            own = [each for each in entries if each.entry.pipeline == name]
            assert json.loads(before[key])["entries"] == [{"hash": e.hash, "text": e.text} for e in own]
            assert key.rpartition("/")[2].startswith(f"{own[0].entry.at:%Y%m%dT%H%M%S}")
        Mirror().follow(entries, session, lab.engine.store)
        assert stored() == before
        Mirror().follow(entries[1:], session, lab.engine.store)
    assert before.items() < stored().items()
    head = lab.state().head
    assert json.loads(before[key_file(head.key)])["artifact_checksum"] == head.artifact.checksum
    assert lab.faults() == []
