"""Where a branch is kept, the rights that it needs, and what is refused."""

import json
import shutil
import uuid
from dataclasses import replace

import boto3
import psycopg2
import pytest

from kfm_dagster.engine.branches import registry
from kfm_dagster.engine.branches.places import UnusableBranch
from kfm_dagster.ledger.schema import metadata
from kfm_dagster.model.errors import KfmError, UsageError
from tests.branches.world import World


def sql(url, *statements):
    connection = psycopg2.connect(url)
    connection.autocommit, cursor = True, connection.cursor()
    try:
        return [(cursor.execute(each), cursor.description and cursor.fetchall())[1] for each in statements]
    finally:
        connection.close()


def limited_client(read, write):
    """A MinIO identity that may only read one bucket."""

    def allow(bucket, *actions):
        resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        return {"Effect": "Allow", "Action": list(actions), "Resource": resources}

    rules = [allow(read, "s3:GetObject", "s3:ListBucket"), allow(write, "s3:*")]
    keys = boto3.client("sts").assume_role(
        RoleArn="arn:xxx:xxx:xxx:xxxx",
        RoleSessionName="branch",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": rules}),
    )["Credentials"]
    return boto3.client(
        "s3",
        aws_access_key_id=keys["AccessKeyId"],
        aws_secret_access_key=keys["SecretAccessKey"],
        aws_session_token=keys["SessionToken"],
    )


def test_select_and_get_are_all_that_it_needs_of_postgres_and_minio(tmp_path, postgres, s3, bucket):
    url, own, role = postgres.database(), f"own-{uuid.uuid4().hex}", f"reader_{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=own)
    world = World(tmp_path, ledger_url=url, store_url=f"s3://{bucket}/kfm")
    production = world.production
    world.deliver()
    production.run()
    sql(url, f"CREATE ROLE {role} LOGIN", f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
    client, reader = limited_client(bucket, own), url.replace("kfm@", f"{role}@")
    with pytest.raises(client.exceptions.ClientError, match="AccessDenied"):
        client.put_object(Bucket=bucket, Key="kfm/x", Body=b"")
    places = {
        "branch_ledger_url": f"{postgres.database()}?options=-csearch_path%3D{{branch}}",
        "branch_store_url": f"s3://{own}/branches/{{branch}}",
    }
    elsewhere = {"home": tmp_path / "worker", "ledger_url": reader, "s3_client": lambda: client, **places}
    branch = world.another("pr-1", **elsewhere)

    def everything():
        # A row that was rewritten or locked gets other transaction ids.
        rows = sql(
            url, *(f"SELECT xmin::text, xmax::text, t::text FROM {each} t" for each in metadata.tables)
        )
        return rows, s3.list_objects_v2(Bucket=bucket)["Contents"]

    before, branch.code["clean"] = everything(), "2"
    ours = "SELECT mode FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE usename = '%s'"
    locks = []
    branch.during = lambda _: locks.extend(sql(url, ours % role)[0])
    assert branch.run() == "duplicate published published"
    assert (branch.stored(), locks) == ({"<1> raw1 clean2", "<1> raw1 clean2 top1"}, [])
    assert everything() == before

    # Production has never seen this branch's home. With the settings, it finds the branch all the same.
    production.engine = replace(production.engine, **places)
    other = world.another("pr-2", **elsewhere)
    assert other.value("top") == "<1> raw1 clean1 top1"
    assert [(each.name, each.results) for each in registry.every(production.engine)] == [
        ("pr-1", 2),
        ("pr-2", 0),
    ]
    assert production.purge("raw").out_of_reach == ()
    assert branch.stored() == set()
    registry.delete(production.engine, "pr-1")
    assert registry.names(production.engine) == ["pr-2"]
    assert not s3.list_objects_v2(Bucket=own, Prefix="branches/pr-1")["KeyCount"]
    world.deliver()
    production.run()
    assert branch.run() == "duplicate published published"


def test_a_takedown_names_the_branch_that_it_cannot_reach_and_reaches_the_others(world, tmp_path):
    far = world.another("far", branch_ledger_url=f"sqlite:///{tmp_path}/disk/far.db")
    far.code["clean"] = "3"
    far.run(), world.branch.run()
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    [missed] = world.production.take_down("raw", erase=True).out_of_reach
    assert missed.startswith("the branch far")
    assert (world.branch.stored(), len(far.stored())) == (set(), 2)
    (tmp_path / "unmounted").rename(tmp_path / "disk")
    assert (far.value("top"), far.stored()) == (None, set())


@pytest.mark.parametrize(
    "name", ["..", "../store", "a/b", ".a", "-a", "a b", "a\n", "é", "a" * 51, "{branch}"]
)
def test_a_name_is_checked_before_it_reaches_a_path(world, name):
    for use in (world.another, lambda it: registry.delete(world.production.engine, it)):
        with pytest.raises(UsageError, match="is not a branch's name"):
            use(name)
    assert not (world.folder / "home/branches").exists()


def test_settings_that_would_write_in_production_or_in_another_branch_are_refused(world, tmp_path):
    home, shared = tmp_path / "home", {"branch_store_url": str(tmp_path / "shared")}
    world.another("first", **shared).run()
    before = world.files()
    for settings, problem in (
        ({"branch_ledger_url": world.production.engine.ledger}, "is not a branch's"),
        ({"branch_store_url": str(home / "store")}, "is a production store"),
        ({"branch_store_url": str(home / "store/public/x")}, "lies inside one"),
        (shared, "where the branch first is"),
    ):
        with pytest.raises(KfmError, match=problem):
            world.another("second", **settings).run()
        with pytest.raises(UnusableBranch, match="There is no branch third"):
            registry.delete(replace(world.production.engine, **settings), "third")
    with pytest.raises(UnusableBranch, match="The branch first is kept in"):
        world.another("first").run()
    assert world.files() == before
    registry.delete(world.production.engine, "first")
    assert not [each for each in (tmp_path / "shared").rglob("*") if each.is_file()]


@pytest.mark.parametrize("harm", ["no ledger", "bad ledger", "no store", "bad note", "foreign", "put back"])
def test_a_branch_that_cannot_be_trusted_is_refused_by_name_and_can_be_deleted(world, tmp_path, harm):
    production, first = world.production, tmp_path / "home/branches/try"
    if harm == "put back":
        shutil.copytree(tmp_path / "home", tmp_path / "other/home")
        world.deliver()
        production.run()
    world.branch.run()
    if harm in ("foreign", "put back"):
        production.engine = replace(production.engine, home=tmp_path / "other/home")
        production.run(*production.code if harm == "foreign" else ["clean"])
    # A copy, since this process has the first one open.
    folder = shutil.copytree(first, production.engine.home / "branches/copy-of-it")
    shutil.rmtree(first)
    folder = folder.rename(folder.with_name("try"))
    if harm.endswith("ledger"):
        for each in folder.glob("ledger.db*"):
            each.is_dir() or each.unlink()
    if harm == "no store":
        shutil.rmtree(folder / "store")
    elif harm.startswith("bad"):
        (folder / {"bad ledger": "ledger.db", "bad note": "place.json"}[harm]).write_text(
            "not what it was " * 99
        )
    problem = {"foreign": "was made against another", "put back": "has followed history"}.get(
        harm, "is damaged"
    )
    with pytest.raises(UnusableBranch, match=f"The branch try {problem}"):
        world.another("try").value("top")
    [listed] = registry.every(production.engine)
    assert problem in listed.problem
    registry.delete(production.engine, "try")
    assert world.another("try").value("top") == production.value("top")


def test_a_branch_needs_a_production_and_makes_none(tmp_path):
    world = World(tmp_path)
    with pytest.raises(UnusableBranch, match="The branch try has no production"):
        world.branch.value("top")
    assert not (tmp_path / "home").exists()
