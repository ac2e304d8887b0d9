from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.records import Slot


def judge(gate, value, *, baseline=None, public=False, sovereignty=(), areas=()):
    return gate.check(
        Candidate(
            _slot=Slot("sites"),
            _load=lambda: value,
            _load_baseline=lambda: baseline,
            checksum="blake3:00",
            guarded=bool(sovereignty),
            sovereignty=sovereignty,
            public=public,
            _load_areas=lambda: areas,
            _quotable=public and not sovereignty,
        )
    )
