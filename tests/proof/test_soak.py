from tests.proof.pipeline import Pipeline
from tests.proof.soak import EMBEDDED, SERVERS, Soak, on_servers


def test_a_short_soak_on_one_machine(tmp_path):
    counts = Soak(Pipeline(tmp_path, "").create()).run([*EMBEDDED] * 3)
    assert counts["reads"] > 0
    assert counts["versions"] > 4


def test_a_short_soak_on_servers(tmp_path, postgres, minio, bucket):
    counts = on_servers(tmp_path, postgres, minio, bucket, [*SERVERS])
    assert counts["reads"] > 0
    assert counts["versions"] > 4
