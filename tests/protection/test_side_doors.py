"""Values and secrets stay out of Dagster's log, the ledger, git and other users' reach."""

import os
import shutil
import subprocess
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from tests.cli.shell import outcomes, run
from tests.lab import Lab
from tests.protection.chain import chain, deliver, write

SECRET = "Spring " + "Creek"
TERMS = {"license": "MIT", "steward": "Office"}


def logged(lab, ran):
    return "".join(map(dg.serialize_value, lab.instance.all_logs(ran.result.run_id)))


def files_with(text, folder="home"):
    files = (each for each in Path(folder).rglob("*") if each.is_file())
    return sorted(each.relative_to(folder).parts[:3] for each in files if text.encode() in each.read_bytes())


@pytest.mark.parametrize("preview", [False, True])
def test_public_values_reach_dagsters_log_only_when_asked_for(tmp_path, preview):
    @kfm.asset(governance=kfm.Governance(care_label="public", **TERMS))
    def names():
        """Names."""
        return pd.DataFrame({"name": [SECRET]})

    ran = (lab := Lab(tmp_path, preview=preview)).run(names)
    assert ran.metadata("names")["dagster/row_count"] == 1
    assert (SECRET in logged(lab, ran)) is preview


def linked():
    Path("out").mkdir(exist_ok=True)
    Path("out", SECRET).symlink_to("elsewhere")
    return Path("out")


@pytest.mark.parametrize(
    "governance", [{"care_label": "restricted"}, {"care_label": "public", "mask": kfm.H3Mask(5)}]
)
@pytest.mark.parametrize(
    "work",
    [
        lambda: pd.Series([SECRET]).astype(float),
        lambda: pd.DataFrame({"name": pd.arrays.SparseArray([SECRET], fill_value=SECRET)}),
        linked,
    ],
)
def test_no_error_quotes_protected_values(lab, governance, work):
    @kfm.asset(governance=kfm.Governance(**governance, **TERMS))
    def names():
        """Names."""
        return work()

    assert SECRET not in logged(lab, lab.run(names, ok=False))


def test_an_errors_text_is_shown_by_why_and_erased_by_a_purge():
    deliver(1, 38.5)
    chain('"restricted"')
    run("materialize sites")
    Path("in/sites_2.csv").write_text(f"latitude,longitude\n{SECRET},1\n")
    path = Path("definitions.py")
    path.write_text(path.read_text().replace("read_csv(step.source)", "read_csv(step.source).astype(float)"))
    said = run("materialize sites --verbose", code=1)
    assert ("ValueError was raised in sites, at " in said, SECRET in said) == (True, False)
    assert SECRET in run("why sites")
    run("purge sites --reason test --yes")
    assert SECRET not in run("why sites")


def test_a_withheld_error_is_retried_as_the_bodys_own_would_be(lab):
    tries = []

    @kfm.asset(
        governance=kfm.Governance(care_label="restricted", **TERMS),
        retry_policy=dg.RetryPolicy(max_retries=1),
    )
    def flaky():
        """Flaky."""
        tries.append(1)
        return float(SECRET) if len(tries) == 1 else 1

    assert SECRET not in logged(lab, lab.run(flaky))


def test_config_is_in_the_private_store_alone_and_still_replays():
    write("""
    class Access(dg.Config):
        key: str
        headers: dict[str, str]

    @kfm.asset(volatile=False)
    def fetched(config: Access):
        return len(config.key + config.headers["Authorization"])
    """)
    config = "ops: {fetched: {config: {key: hunter22, headers: {Authorization: Bearer hunter22}}}}"
    Path("config.yaml").write_text(config)
    run("materialize --config config.yaml")
    assert files_with("hunter22") == [("store", "private", "config")]
    assert outcomes("replay fetched") == {"fetched": "replayed"}


def test_git_takes_nothing_from_a_home_or_a_private_store():
    deliver(1, 38.5)
    chain('"restricted"', '"restricted"', settings='store_url="elsewhere"')
    run("materialize")
    git = shutil.which("git")
    subprocess.run([git, "init", "-q"], check=True)
    listed = subprocess.run([git, "add", "--dry-run", "."], check=True, capture_output=True, text=True).stdout
    assert sorted(each for each in listed.split("'")[1::2] if "pycache" not in each) == [
        "definitions.py",
        "in/sites_1.csv",
    ]


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def open_to_others(path):
    return bool(Path(path).stat().st_mode & 0o004)


def test_other_users_read_no_event_and_no_private_version(umask):
    deliver(1, 38.5)
    chain()
    run("materialize")
    for dataset in ("tidy", "layer"):
        run(f"get {dataset}")
    files = ["home/events.jsonl", "home/openlineage.jsonl", "tidy.parquet", "layer.parquet"]
    assert list(map(open_to_others, files)) == [False, False, False, True]


def test_a_web_server_reads_public_files_under_any_umask(umask):
    umask(0o077)
    deliver(1, 38.5)
    chain(settings='sinks=[kfm.ExportSink("export")]')
    run("materialize")
    assert all(
        open_to_others(each) for top in ("home/store/public", "export") for each in Path(top).rglob("*")
    )
    assert all(Path(each).stat().st_mode & 0o001 for each in ("home", "home/store", "home/store/public"))
    assert not Path("home/store/private").stat().st_mode & 0o077
    run("doctor")
    Path("home/store/public/dcat.ttl").chmod(0o600)
    assert "A web server cannot read" in run("doctor", code=1)
