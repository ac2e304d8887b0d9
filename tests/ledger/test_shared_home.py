import os

from kfm_dagster.engine.core import Engine


def test_a_group_can_share_the_locks_of_a_home(tmp_path):
    before = os.umask(0o002)
    try:
        with Engine(home=tmp_path / "home").session() as session, session.locked(["a slot"], 0):
            locks = [each for each in tmp_path.rglob("*") if each.is_file() and "locks" in each.parent.name]
            assert "create" in [each.name for each in locks]
            assert all(each.stat().st_mode & 0o020 for each in locks)
    finally:
        os.umask(before)
