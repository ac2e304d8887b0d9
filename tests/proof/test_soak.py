from tests.proof.pipeline import Pipeline
from tests.proof.soak import soak


def test_a_short_soak_loses_doubles_and_tears_nothing(tmp_path, ledger_url):
    counted = soak(Pipeline(tmp_path, ledger_url).create(), kills=6)
    assert counted["versions"] > 2
    assert counted["reads"] > 0
