import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.definition import Definition
from kfm_dagster.ledger import dead_letters, revisions
from kfm_dagster.model.envelopes import parse_envelope
from kfm_dagster.model.errors import Refused, UsageError
from tests.plugin.ticks import Watch

ASKED = Asked("an operator", "a test")
SOURCE = kfm.EventSource(allow=["in"])


@kfm.asset(source=SOURCE)
def raw(step: kfm.Step):
    return step.source.read_text()


def send(lab, version, name, **fields):
    envelope = parse_envelope({"dataset_id": "raw", "version": version, "source_uri": f"in/{name}", **fields})
    return intake.submit(lab.engine, [intake.admit(Definition(dataset="raw", source=SOURCE), envelope)])[0]


def on_record(lab):
    with lab.engine.session() as session:
        return revisions.of_dataset(session, "raw")


def test_eight_senders_of_one_envelope_journal_it_once(each_lab):
    with ThreadPoolExecutor(8) as pool:
        statuses = sorted(pool.map(lambda _: send(each_lab, "v1", "a").status, range(8)))
    assert statuses == ["duplicate"] * 7 + ["received"]
    assert (len(each_lab.journal("raw")), on_record(each_lab)[0].duplicates) == (1, 7)


def test_a_stricter_repeat_overtakes_a_running_step_and_a_looser_one_changes_nothing(lab):
    statuses = []

    @kfm.asset(name="raw", source=SOURCE)
    def overtaken(step: kfm.Step):
        statuses.append(send(lab, "v1", "a", care_label="restricted").status)
        return 1

    lab.write("in/a", "a")
    send(lab, "v1", "a", care_label="public")
    lab.run(overtaken)
    assert (statuses, lab.state("raw").head.protection.label) == (["relabelled", "duplicate"], "restricted")
    assert send(lab, "v1", "a", care_label="public").status == "duplicate"
    assert on_record(lab)[0].revision.envelope.care_label == "restricted"


def test_a_conflict_names_ids_that_end_it_and_a_withdrawn_envelope_does_not_come_back(lab):
    for name in "ab":
        lab.write(f"in/{name}", name)
        send(lab, "v1", name)
    watch = Watch(lab, [raw])
    assert (watch.settle(), "Two envelopes give version v1" in watch.said) == ([], True)
    identifier = re.search(r"in/a, id (\w+)", lab.run(raw, ok=False).error)[1]
    intake.withdraw(lab.engine, identifier[:8], ASKED)
    assert send(lab, "v1", "a").status == "withdrawn"
    assert (watch.settle(), lab.io.load("raw")) == (["raw"], "b")


def test_withdrawing_the_latest_envelope_brings_back_the_one_before(lab):
    watch = Watch(lab, [raw])
    for version, name in (("v9", "a"), ("v10", "b")):
        lab.write(f"in/{name}", name)
        send(lab, version, name, event_id=f"event-{name}")
        assert (watch.settle(), lab.io.load("raw")) == (["raw"], name)
    for _ in range(2):
        intake.withdraw(lab.engine, "event-b", ASKED)
    assert (watch.settle(), lab.io.load("raw")) == (["raw"], "a")
    assert [each.action for each in lab.journal("raw") if each.kind == "decided"] == ["withdraw"]


def test_a_name_must_mean_exactly_one_revision(lab):
    first = send(lab, "v1", "a", event_id="twice")
    send(lab, "v2", "a", event_id="twice")
    with pytest.raises(UsageError, match=f"names 2 revisions.*{first.id}"):
        intake.withdraw(lab.engine, "twice", ASKED)
    with pytest.raises(UsageError, match="Nothing on record"):
        intake.withdraw(lab.engine, "", ASKED)


def test_a_listed_file_can_be_withdrawn_unless_no_other_could_take_its_place(lab):
    def watching(pattern):
        return Watch(lab, [kfm.asset(name="raw", source=kfm.Source(pattern))(lambda: 1)])

    lab.write("in/1", "a")
    mistake = lab.write("in/99", "b")
    watch = watching("in/{revision}")
    watch.tick()
    mistake.unlink()
    assert (watch.settle(), "needs in/99, which has gone" in watch.said) == ([], True)
    intake.withdraw(
        lab.engine, next(each.id for each in on_record(lab) if each.revision.uri == "in/99"), ASKED
    )
    assert (watch.settle(), lab.io.load("raw")) == (["raw"], 1)

    watching("in/1").tick()
    with pytest.raises(Refused, match="could never run again"):
        intake.withdraw(
            lab.engine, next(each.id for each in on_record(lab) if not each.revision.revision), ASKED
        )


def test_what_is_set_aside_is_short_and_holds_no_credential(each_lab):
    bodies = [
        '{"Token": "hunter2"',
        '{\\"credentials\\": {\\"for\\": \\"hunter2\\"}}',
        "see https://me:hunter2@example.org/",
        "see https:\\/\\/me:hunter2@example.org/",
        "https://example.org/a?sv=1&sig=hunter2",
        "https://example.org/a?X-Amz-Credential=hunter2",
        "Authorization: Basic hunter2",
        "\0\ud800" + "x" * 1_000_000,
    ]
    with each_lab.engine.session() as session:
        for body in [*bodies, *bodies, "plain"]:
            dead_letters.add(session, body, "Junk.")
        kept = [each.body for each in dead_letters.messages(session)]
    assert (len(kept), kept[-1]) == (len(bodies) + 1, "plain")
    assert all("hunter2" not in each and len(each) < 17_000 for each in kept)
