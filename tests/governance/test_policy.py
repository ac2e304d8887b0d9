import pytest

from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.labels import Label, Protection
from tests.gates.candidates import judge

COMPLETE = {"care_label": "public", "license": "CC0-1.0", "steward": "Data office"}


def test_fair_care_lists_all_that_is_missing():
    gate = Governance(license="free", sovereignty=True, ai_generated=True).gates("", " ")[0]
    verdict = judge(gate, None)
    assert not verdict.passed
    for need in ("identifier", "description", "SPDX", "steward", "label", "authority", "model"):
        assert need in verdict.message
    assert judge(Governance(**COMPLETE).gates("sites", "Sites.")[0], None).passed


def test_sovereign_data_is_guarded_even_without_its_authority():
    assert Governance(sovereignty="").protection.guarded
    declared = Governance(care_label="public", sovereignty="A council")
    assert declared.protection == Protection(Label.PUBLIC, ("A council",))


def test_an_unknown_label_is_refused_at_once():
    with pytest.raises(UsageError, match="public, sensitive, restricted"):
        Governance(care_label="secret")


def test_generated_data_needs_an_ethics_gate_or_is_held_before_it_is_public():
    gates = Governance(ai_generated=True, ai_model="m").gates("a", "b")
    assert [gate.name for gate in gates] == ["fair_care", "locations", "ethics"]
    assert judge(gates[2], 1).passed
    held = judge(gates[2], 1, public=True)
    assert (held.passed, held.action) == (False, "hold")
    own = Governance(ai_generated=True, ethics=lambda value: value == 1).gates("a", "b")[2]
    assert [judge(own, value, public=True).passed for value in (1, 2)] == [True, False]


@pytest.mark.parametrize("change", [{"license": "MIT"}, {"steward": ""}, {"sovereignty": True}])
def test_a_changed_declaration_changes_the_fingerprint(change):
    before, after = (Governance(**fields).gates("a", "b")[0] for fields in (COMPLETE, COMPLETE | change))
    assert before.fingerprint() != after.fingerprint()
