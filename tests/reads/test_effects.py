"""Assets whose work is somewhere else."""

import sqlite3
from pathlib import Path

import pytest

WAREHOUSE = """
class Warehouse(dg.ConfigurableResource):
    path: str
    password: str = "one"
    seconds: float = 5

    def run(self, *statement):
        with sqlite3.connect(self.path) as connection:
            return connection.execute(*statement).fetchall()

RESOURCES = {"db": Warehouse(path="a.db")}

@kfm.asset(volatile=False)
def it(seed, db: Warehouse):
    with open("bodies.log", "a") as log:
        log.write("x")
    db.run("create table if not exists t (n)")
    db.run("delete from t")
    if seed < 0:
        raise ValueError
    db.run("insert into t values (?)", [seed])
    return None

@kfm.asset(deps=[it], volatile=False, read_only=True)
def total(db: Warehouse):
    return db.run("select sum(n) from t")[0][0]
"""
DIRECT = """
@kfm.asset()
def it(seed):
    with open("bodies.log", "a") as log, sqlite3.connect("a.db") as connection:
        log.write("x")
        connection.execute("create table if not exists t (n)")
        connection.execute("insert into t values (?)", [seed])
    return None
"""
EITHER = pytest.mark.parametrize("gives", ["None", "1"], ids=["nothing", "a row count"])


def table(name="a.db"):
    return [n for (n,) in sqlite3.connect(name).execute("select n from t")]


def bodies():
    return len(Path("bodies.log").read_text())


def deliver(project, seed, code=0):
    project.write({"seed.txt": str(seed)})
    return project.outcomes(code=code)["it"]


@EITHER
@pytest.mark.parametrize("bad", [2, -1], ids=["bad data", "a failure half-way"])
def test_good_then_bad_then_good_leaves_the_good_rows(project, gives, bad):
    project.define(WAREHOUSE.replace("return None", f"return {gives}"))
    deliver(project, 1)
    deliver(project, bad, code=bad < 0)
    assert deliver(project, 1) == ("published" if gives == "None" else "unchanged")
    assert (table(), project.value("total"), project.step(), bodies()) == ([1], 1, "duplicate", 3)
    deliver(project, 3)
    assert project.value("total") == 3


def test_readers_wait_while_the_last_body_is_unfinished(project):
    project.define(WAREHOUSE)
    deliver(project, 1)
    deliver(project, -1, code=1)
    project.edit("sum(n)", "total(n)")
    assert (project.step("total"), project.result.success, project.value("total")) == ("blocked", False, 1)


def test_a_rollback_leaves_it_to_run_again_and_takes_its_readers_back(project):
    project.define(WAREHOUSE)
    deliver(project, 1)
    deliver(project, 2)
    assert "kfm rollback seed --downstream" in project.kfm("rollback it --reason bad", code=1)
    assert "it returns nothing, and is left to run again" in project.kfm(
        "rollback seed --downstream --reason bad"
    )
    assert (project.value("total"), project.step("total"), project.tick()) == (1, "blocked", ["it"])
    assert project.outcomes() == {"seed": "revoked", "it": "published", "total": "unchanged"}
    assert (table(), deliver(project, 3), table()) == ([1], "published", [3])
    project.kfm("gc --yes")
    Path("home/ledger.db").unlink()
    project.kfm("restore")
    assert (project.step(), bodies()) == ("duplicate", 4)
    project.kfm("verify --deep")


def test_a_rollback_of_its_run_leaves_it_to_run_again(project):
    project.define(WAREHOUSE)
    run = project.kfm("materialize --json")[1]["run_id"]
    assert project.kfm(f"rollback --run {run} --reason bad --json")["again"] == [
        {"dataset": "it", "partition": ""}
    ]
    assert project.step() == "published"


def test_a_new_database_is_filled_and_a_new_password_repeats_nothing(project):
    project.define(WAREHOUSE)
    deliver(project, 1)
    project.edit('path="a.db"', 'path="a.db", password="two"')
    assert project.step() == "duplicate"
    as_the_launchpad_sends_it = {"db": {"config": {"password": "two", "path": "a.db", "seconds": 5}}}
    assert project.step(run_config={"resources": as_the_launchpad_sends_it}) == "duplicate"
    project.edit("a.db", "b.db")
    assert (project.step(), table("b.db")) == ("published", [1])
    configured = {"resources": {"db": {"config": {"path": "c.db"}}}}
    assert (project.step(run_config=configured), table("c.db")) == ("published", [1])


def test_a_changed_secret_repeats_no_effect(project, monkeypatch):
    project.define(WAREHOUSE.replace('log.write("x")', 'log.write(os.environ["DB_URL"][0])'))
    ended = []
    for url in ("postgresql://me:one@a/db", "postgresql://me:two@a/db", "postgresql://me:two@b/db"):
        monkeypatch.setenv("DB_URL", url)
        ended.append(deliver(project, 1))
    assert ended == ["published", "duplicate", "published"]


@pytest.mark.parametrize("gives", ["dg.Output(None, %s)", "dg.MaterializeResult(%s)"])
@pytest.mark.parametrize("decorator", ["kfm.asset(volatile=False)", "kfm.asset(volatile=True)", "dg.asset"])
def test_readers_count_its_data_version(project, gives, decorator):
    version = gives % "data_version=dg.DataVersion(str(seed // 10))"
    project.define(
        WAREHOUSE.replace("return None", f"return {version}").replace("kfm.asset(volatile=False)", decorator)
    )
    ended = []
    for seed in (10, 11, 12, 20):
        project.write({"seed.txt": str(seed)})
        ended.append(project.outcomes()["total"])
    assert ended == ["published", "duplicate", "duplicate", "published"]


def test_a_replay_passes_it_over_and_a_lost_artifact_repeats_nothing(project):
    project.define(WAREHOUSE)
    deliver(project, 1)
    [ending] = project.kfm("replay it --json")
    assert (ending["outcome"], "would repeat its effect" in ending["reason"]) == ("duplicate", True)
    next(
        each for each in Path("home/store").glob("**/artifacts/*/*") if each.read_bytes() == b"null"
    ).unlink()
    assert (project.step(), bodies()) == ("rebuilt", 1)


@EITHER
def test_a_doubt_blocks_it_and_gives_the_choices(project, gives):
    project.define(DIRECT.replace("return None", f"return {gives}"))
    deliver(project, 1)
    plan = project.plan()
    assert (plan["action"], plan["blocked_by"], project.tick()) == ("always", "doubt", [])
    assert all(each in plan["reasons"] for each in ("a.db", "depends_on", "volatile=False", "--force"))
    assert (deliver(project, 1, code=1), table()) == ("blocked", [1])
    deliver(project, 2)
    project.kfm("materialize it --force")
    project.edit("asset()", "asset(volatile=False)")
    assert (project.step(), table()) == ("duplicate", [1, 2, 2])


def test_accept_repeats_neither_it_nor_its_readers(project):
    project.define(WAREHOUSE)
    deliver(project, 1)
    project.edit("delete from t", "delete from t where 1")
    assert project.kfm("accept --reason same --json")["replayed"] == []
    assert (set(project.outcomes().values()), bodies()) == ({"duplicate"}, 1)


@pytest.mark.parametrize(
    "appends",
    [
        "rows.to_file(NAME + 'gpkg', mode='a' if os.path.exists(NAME + 'gpkg') else 'w')",
        "rows.to_csv(NAME + 'csv', mode='a' if os.path.exists(NAME + 'csv') else 'w')",
    ],
)
def test_partitions_that_add_to_one_file_are_not_repeated(project, appends):
    project.define(f"""
import geopandas as gpd
NAME = "shared."

@kfm.asset(partitions_def=dg.StaticPartitionsDefinition(list("abc")), volatile=False)
def it(seed):
    rows = gpd.GeoDataFrame(geometry=gpd.points_from_xy([1], [2]), crs=4326)
    {appends}
""")
    assert set(project.outcomes().values()) == {"published"}
    assert set(project.outcomes().values()) == {"duplicate"}
