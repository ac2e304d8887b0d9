"""Where reads meet caches, ranges, processes, gates, labels and the sensor; and how users settle them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.lab import kfm_command
from tests.reads.forms import body

LOOKUP = body("return seed * int(Path('n.txt').read_text())")


def test_an_earlier_file_brings_its_result_back_and_a_touch_changes_nothing(project):
    project.define(LOOKUP)
    ended = []
    for text in ("1", "2", "1", "1"):
        project.write({"n.txt": text})
        ended.append((project.outcomes()["it"], project.value()))
    assert ended == [("published", 10), ("published", 20), ("reused", 10), ("duplicate", 10)]


def test_a_duplicate_reads_no_file_whose_stamp_stands(project, monkeypatch):
    from kfm_dagster.versioning.reads import files

    project.write({"n.txt": "1"})
    project.define(LOOKUP)
    project.outcomes()
    monkeypatch.setattr(files, "_digests", {})
    monkeypatch.setattr(files, "hash_file", pytest.fail)
    assert project.step() == "duplicate"


def test_a_file_that_the_body_writes_is_made_again(project):
    project.define(body("Path('report.txt').write_text(str(seed))\nreturn 'report.txt'"))
    for seed in ("1", "2", "1"):
        project.write({"seed.txt": seed})
        project.outcomes()
        assert Path("report.txt").read_text() == seed
    Path("report.txt").unlink()
    assert "report.txt, which the body writes, has gone" in project.plan()["reasons"]
    assert (project.step(), Path("report.txt").read_text(), project.step()) == ("unchanged", "1", "duplicate")


RANGE = """
from functools import cache

@cache
def factor():
    return int(Path('.'.join(['n', 'txt'])).read_text())

LETTERS = dg.StaticPartitionsDefinition(list("abc"))

@kfm.asset(partitions_def=LETTERS, backfill_policy=dg.BackfillPolicy.single_run())
def it(step: kfm.Step, seed):
    Path("last.txt").write_text(step.partition)
    return factor() * int(Path(f"{step.partition}.in").read_text())
"""


def test_in_a_range_a_cached_read_counts_for_all_and_an_own_file_for_one(project):
    project.define(RANGE)
    project.write({"n.txt": "1", "a.in": "1", "b.in": "2", "c.in": "3"})
    project.outcomes()
    project.write({"b.in": "5"})
    assert list(project.outcomes("materialize it").values()) == ["duplicate", "published", "duplicate"]
    project.write({"n.txt": "10"})
    project.outcomes()
    assert [project.value("it", each) for each in "abc"] == [10, 50, 30]


def test_the_multiprocess_executor_sees_files_and_variables(project):
    project.define(
        body("import polars\nreturn polars.read_csv('n' + '.csv'.strip()).item() * int(os.environ['N'])")
    )
    for n, factor, outcome in (
        (1, 1, "published"),
        (1, 1, "duplicate"),
        (2, 1, "published"),
        (2, 3, "published"),
    ):
        project.write({"n.csv": f"n\n{n}\n"})
        command = ["-m", "dagster", "asset", "materialize", "-f", "definitions.py", "--select", "*"]
        subprocess.run(
            [sys.executable, *command], env={**os.environ, "N": str(factor)}, check=True, capture_output=True
        )
        assert (project.kfm("why it --json")[0]["last"]["outcome"], project.value()) == (outcome, n * factor)


@pytest.mark.parametrize(
    "asks",
    ["context.run.tags.get('n')", "context.op_execution_context.get_tag('n')", "dict(context.run.tags)['n']"],
)
def test_a_run_tag_counts_in_a_step(project, asks):
    project.define(body(f"return {asks}", arguments="context, seed"))
    project.outcomes("materialize seed")
    assert [project.step(tags={"n": each}) for each in "112"] == ["published", "duplicate", "published"]
    assert (project.value(), project.plan()["action"], project.tick()) == ("2", "current", [])


def test_the_order_of_a_config_mapping_counts(project):
    head = "class Rules(dg.Config):\n    rules: dict[str, int]"
    project.define(body("return next(iter(config.rules))", head, arguments="seed, config: Rules"))
    for rules, first in (("{a: 1, b: 2}", "a"), ("{b: 2, a: 1}", "b")):
        project.write({"run.yaml": f"ops: {{it: {{config: {{rules: {rules}}}}}}}"})
        assert (
            first == "a"
            or "The order of config rules changed."
            in project.kfm("plan --config run.yaml --json")["slots"][1]["reasons"]
        )
        assert (project.outcomes("materialize --config run.yaml")["it"], project.value()) == (
            "published",
            first,
        )


def test_the_sensor_sees_a_new_default_unless_the_slot_ran_with_config_of_its_own(project):
    schema = "config_schema={'n': dg.Field(int, default_value=1)}"
    project.define(
        body(
            "return context.op_config['n']", arguments="context: dg.OpExecutionContext, seed", options=schema
        )
    )
    project.outcomes()
    project.edit("default_value=1", "default_value=2")
    assert project.tick() == ["it"]
    project.step(run_config={"ops": {"it": {"config": {"n": 7}}}})
    assert project.tick() == []


def test_the_local_time_zone_counts_for_code_that_uses_it(project, monkeypatch, request):
    project.define(body("return datetime.fromtimestamp(0).hour", "from datetime import datetime"))
    request.addfinalizer(time.tzset)
    with monkeypatch.context() as patch:
        for zone, hour in (("UTC0", 0), ("JST-9", 9)):
            patch.setenv("TZ", zone)
            time.tzset()
            assert (project.outcomes()["it"], project.value()) == ("published", hour)


def test_a_pool_that_ends_its_workers_does_not_stop_the_command(project):
    lines = "with multiprocessing.Pool(1) as pool:\n    pool.apply_async(time.sleep, [60])"
    lines += "\n    time.sleep(0.5)\nreturn 1"
    project.define(body(lines, "import multiprocessing, time"))
    assert "2 published" in kfm_command(project.folder, "materialize")


def test_a_secret_counts_and_is_stored_nowhere(project, monkeypatch):
    project.define(body("return len(os.environ['API_TOKEN'])"))
    for token in ("hunter2", "hunter22"):
        monkeypatch.setenv("API_TOKEN", token)
        assert project.outcomes()["it"] == "published"
    assert not any(b"hunter2" in each.read_bytes() for each in Path("home").rglob("*") if each.is_file())


@pytest.mark.parametrize(
    ("pattern", "lines", "change"),
    [
        ("cache/*", "return Path('cache/a').read_text()", lambda project, _: project.write({"cache/a": "2"})),
        ("env:RUN_*", "return os.environ.get('RUN_ID', '1')", lambda _, patch: patch.setenv("RUN_ID", "2")),
        ("code", "return '1'", lambda project, _: project.edit("return '1'", "return '2'")),
    ],
)
def test_an_ignored_read_counts_again_once_it_is_no_longer_ignored(
    project, monkeypatch, pattern, lines, change
):
    project.write({"cache/a": "1"})
    project.define(body(lines, options=f"code_version='1', ignore_reads=[{pattern!r}]"))
    project.outcomes()
    change(project, monkeypatch)
    assert project.step() == "duplicate"
    project.edit(f"ignore_reads=[{pattern!r}]", "")
    project.edit("allow_pickle=True", f"ignore_reads=[{pattern!r}]")
    assert project.step() == "duplicate"
    project.edit(f"ignore_reads=[{pattern!r}]", "")
    assert (project.step(), project.value()) == ("published", "2")


@pytest.mark.parametrize(("times", "outcome", "bodies"), [(2, "published", 3), (9, "failed", 4)])
def test_a_file_that_someone_changes_under_the_body_starts_it_again(project, times, outcome, bodies):
    head = f"""
import threading, queue
ASKED, DONE = queue.Queue(), queue.Queue()
def someone():
    for n in range(99):
        ASKED.get()
        Path("count").write_text(str(n + 1))
        if n < {times}:
            Path("n.txt").write_text("x" * (n + 2))
        DONE.put(n)
threading.Thread(target=someone, daemon=True).start()
"""
    project.write({"n.txt": "x"})
    project.define(body("text = Path('n.txt').read_text()\nASKED.put(0)\nDONE.get()\nreturn text", head))
    assert project.outcomes(code=outcome == "failed")["it"] == outcome
    assert int(Path("count").read_text()) == bodies
    assert outcome == "failed" or project.value() == Path("n.txt").read_text()


def test_a_gate_is_asked_again_when_its_file_changes(project):
    gate = "def small(n):\n    return n < int(Path('limit.txt').read_text())"
    project.define(body("return seed", gate, options="gates=[small]"))
    project.write({"limit.txt": "99"})
    project.outcomes()
    assert project.plan()["action"] == "current"
    project.write({"limit.txt": "5"})
    assert (project.plan()["action"], project.tick(), project.step()) == ("check", ["it"], "rejected")
    assert project.tick() == []


def test_a_rejected_or_failed_body_is_asked_for_when_its_file_is_mended(project):
    project.define(
        LOOKUP.replace(
            "asset()",
            "asset(gates=[lambda n: n > 0], description='N.', "
            "governance=kfm.Governance(care_label='restricted', license='MIT', steward='Us'))",
        )
    )
    for text, outcome in (("x", "failed"), ("0", "rejected")):
        project.write({"n.txt": text})
        assert project.outcomes(code=1)["it"] == outcome
        assert project.tick() == []
        project.write({"n.txt": "1"})
        assert project.tick() == ["it"]


def test_a_loaded_head_passes_on_its_protection_and_goes_with_a_rollback(project):
    terms = "license='MIT', steward='Us'"
    project.define(f"""
@kfm.asset(governance=kfm.Governance(care_label='restricted', {terms}), description='Sites.')
def sites(seed):
    return seed

@kfm.asset(volatile=False, governance=kfm.Governance(care_label='public', {terms}), description='Shown.')
def shown():
    return IO.load('sites')

@kfm.asset(volatile=False)
def it():
    return IO.load('sites')
""")
    for seed in "12":
        project.write({"seed.txt": seed})
        project.outcomes("materialize seed sites")
        assert project.outcomes("materialize it shown", code=1) == {"it": "published", "shown": "held"}
    assert not list(Path("home/store").glob("public/data/*"))
    project.kfm("rollback seed --downstream --reason bad")
    assert project.value() == 1


@pytest.mark.parametrize("made", ["tempfile.mkdtemp(dir='.')", "datetime.datetime.now()"])
def test_an_unstable_global_is_named_and_not_asked_for(project, made):
    project.define(
        body("return seed + 0 * len(str(UNSTABLE))", f"import datetime, tempfile\nUNSTABLE = {made}")
    )
    project.outcomes()
    plan = project.plan()
    assert (plan["action"], project.tick()) == ("always", [])
    assert "the global UNSTABLE" in plan["reasons"]
    project.edit("asset()", "asset(ignore_reads=['global:UNSTABLE'])")
    assert project.step() == "duplicate"
    project.edit("seed + 0", "seed + 1")
    assert project.tick() == ["it"]


def test_the_sensor_asks_once_for_a_value_that_no_worker_sees(project, monkeypatch):
    monkeypatch.setattr("kfm_dagster.plugin.sensing.backoff.FIRST_WAIT", 0)
    project.define(body("return os.environ['N']"))

    def as_seen(value, action):
        monkeypatch.setenv("N", value)
        return action()

    as_seen("worker", project.outcomes)
    assert [as_seen("sensor", project.tick), as_seen("worker", project.step)] == [["it"], "duplicate"]
    assert [as_seen(each, project.tick) for each in ("sensor", "sensor", "other")] == [[], [], ["it"]]


def test_a_class_that_a_library_has_moved_is_blamed_on_the_library(project):
    def install(version, module):
        project.write({
            "site-packages/frames.py": f"class Frame:\n    __module__ = {module!r}",
            "site-packages/frames-1.dist-info/METADATA": f"Name: frames\nVersion: {version}\n",
        })  # fmt: skip

    head = "sys.path.append(os.path.abspath('site-packages'))\nimport frames\nfrom frames import Frame"
    project.define(body("return Frame.__name__", head) + "\n@kfm.asset\ndef load(seed):\n    Frame()")
    install(2, "frames.core")
    project.outcomes()
    install(3, "frames")
    assert project.plan()["reasons"].startswith("The library frames went from 2 to 3. Next")
    for outcome in ("unchanged", "duplicate"):
        assert project.outcomes() == {"seed": "duplicate", "it": outcome, "load": "duplicate"}


def test_a_value_that_only_points_at_data_is_refused(project):
    project.write({"n.csv": "n\n1\n"})
    project.define(body("import polars\nreturn {'table': polars.scan_csv('n.csv')}"))
    assert "LazyFrame only points at data" in project.kfm("materialize --json", code=1)[1]["reason"]


def test_a_probe_takes_the_step_and_resources_and_stands_for_volatile(project):
    project.define("""
class Db(dg.ConfigurableResource):
    def ask(self, query):
        return sqlite3.connect("x.db").execute(query).fetchall()

def mark(step, db):
    return db.ask("pragma user_version")

RESOURCES = {"db": Db()}

@kfm.asset(depends_on=[mark], read_only=True)
def it(db: Db):
    return db.ask("pragma user_version")[0][0]
""")
    project.outcomes()
    assert (project.tick(), project.step()) == ([], "duplicate")
    subprocess.run(
        [sys.executable, "-c", "import sqlite3; sqlite3.connect('x.db').execute('pragma user_version=7')"]
    )
    assert "The answer of the probe mark changed." in project.plan()["reasons"]
    assert (project.tick(), project.step(), project.value()) == (["it"], "published", 7)
    project.edit('return db.ask("pragma user_version")\n', "raise OSError\n")
    assert (project.plan()["blocked_by"], project.step()) == ("source", "failed")


def test_rolled_back_bytes_that_come_from_a_new_file_are_held(project):
    project.define(LOOKUP)
    for text in "12":
        project.write({"n.txt": text})
        project.outcomes()
    project.kfm("rollback it --reason bad")
    assert project.step() == "revoked"
    project.write({"n.txt": "02"})
    assert (project.step(), project.value()) == ("held", 10)


def test_accept_refuses_code_that_is_known_to_give_another_result(project):
    project.define(body("return 1"))
    project.outcomes()
    project.edit("return 1", "return 2")
    project.outcomes()
    project.edit("return 2", "return 1")
    assert "known to give another result" in project.kfm("accept --reason same --verify 0", code=1)


def test_a_replay_names_the_read_that_has_changed(project):
    project.define(LOOKUP)
    project.write({"n.txt": "1"})
    project.outcomes()
    project.write({"n.txt": "2"})
    assert "the file n.txt changed" in project.kfm("replay it --json", code=1)[0]["reason"]


def test_accept_spares_a_refactoring_and_nothing_else(project):
    project.define(LOOKUP)
    project.write({"n.txt": "1"})
    project.outcomes()
    project.edit("seed * int", "seed * 2 * int")
    assert "diverged" in project.kfm("accept --reason same", code=1)
    project.edit("seed * 2 * int", "seed * 1 * int")
    project.write({"n.txt": "2"})
    assert "the file n.txt changed" in project.kfm("accept --reason same --verify 0", code=1)
    project.write({"n.txt": "1"})
    events = Path("home/events.jsonl").read_text()
    assert len(project.kfm("accept --reason same --json")["replayed"]) == 1
    assert (project.step(), Path("home/events.jsonl").read_text()) == ("duplicate", events)
    assert [each["action"] for each in project.kfm("audit --json")] == ["accept"]
    project.write({"n.txt": "3"})
    assert (project.step(), project.value()) == ("published", 30)
    project.kfm("verify --deep")
