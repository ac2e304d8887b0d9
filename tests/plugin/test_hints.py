import dagster as dg
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kfm_dagster as kfm
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.hints import with_jobs
from tests.plugin.launching import forms_in

UNSIGNED = {"who": "", "reason": ""}
SLOT = {"dataset": "a", "partition": "1"}
MESSAGES = {
    "See: kfm plan a --partition 1.": ("plan", SLOT),
    "See: kfm status": ("plan", {}),
    "Inspect it: kfm get a --partition 1 --rejected": ("held", SLOT),
    "To publish it: kfm approve a --partition 1 --reason REASON": ("held", SLOT),
    "kfm approve a --revoke --reason REASON": ("revoke", {"dataset": "a", **UNSIGNED}),
    "kfm rollback a --partition 1 --to 3 --downstream": (
        "rollback",
        {**SLOT, "to": 3, "downstream": True, **UNSIGNED},
    ),
    "kfm invalidate a --partition 1 --reason REASON, and then": ("invalidate", {**SLOT, **UNSIGNED}),
    "kfm accept a --partition 1 --reason REASON. Or not.": ("accept", {**SLOT, **UNSIGNED}),
    "kfm takedown a --earlier --lift --reason REASON": (
        "takedown",
        {"dataset": "a", "earlier": True, "lift": True, **UNSIGNED},
    ),
    "kfm purge a --checksum blake3:ab --only --no-source --reason REASON": (
        "purge",
        {"dataset": "a", "checksum": "blake3:ab", "only": True, "source": False, **UNSIGNED},
    ),
    "To go on: kfm unfreeze --reason REASON": ("unfreeze", UNSIGNED),
    "kfm override 'a b' --hours 4 --reason REASON": ("override", {"pipeline": "a b", "hours": 4, **UNSIGNED}),
    "kfm events withdraw 00123456 --reason REASON": ("withdraw", {"id": "00123456", **UNSIGNED}),
    "Mend it, then run: kfm outbox retry --sink hook": ("outbox", {"sink": "hook", "retry": True}),
    "kfm outbox skip hook a --partition 1 --reason REASON": ("skip", {"sink": "hook", **SLOT, **UNSIGNED}),
    "kfm places --forget s3://old --reason REASON": ("places", {"forget": "s3://old", **UNSIGNED}),
    "kfm verify --deep --repair": ("verify", {"deep": True, "repair": True}),
}


@pytest.fixture(scope="module")
def defs():
    return dg.Definitions(jobs=kfm.jobs(), resources={"io_manager": kfm.IdempotentIOManager()})


@pytest.mark.parametrize("message", MESSAGES)
def test_a_command_becomes_a_form_that_its_job_takes(defs, message):
    shown = with_jobs(message)
    assert shown.startswith(f"{message}\n")
    assert with_jobs(shown) == shown
    assert forms_in(shown) == [MESSAGES[message]]
    action, form = MESSAGES[message]
    dg.validate_run_config(
        defs.resolve_job_def(f"kfm_{action}"), {"ops": {f"kfm_{action}_form": {"config": form}}}
    )


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\u2068\u2069"), min_size=1))
def test_any_partition_key_comes_through_as_text(partition):
    slot = Slot("a", partition)
    shown = with_jobs(f"{slot.command('approve')} --reason REASON", held={slot: "blake3:ab"})
    form = {"dataset": "a", "partition": partition, "checksum": "blake3:ab", **UNSIGNED}
    assert forms_in(shown.split("\n")[-1]) == [("approve", form)]


def test_only_our_own_commands_that_have_a_job_are_named():
    for message in (f"It said {verbatim('kfm purge a')}.", "Run: kfm restore", "See: kfm outbox skip --help"):
        assert with_jobs(message) == message
    assert with_jobs("See: kfm verify", io_manager_key="kept").endswith("the job kfm_verify_kept")
