"""The deployment page's commands, as they are written, against Postgres with passwords and MinIO."""

import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psycopg2
import pytest

from tests import servers
from tests.conftest import needs

PAGE = (servers.ROOT / "docs/deployment.md").read_text()
PATIENCE = 300


@pytest.fixture
def guarded_postgres():
    """Only its administrator gets in without a password."""
    needs("initdb")
    with servers.Postgres() as server:
        rules = "host all kfm 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        (server.folder / "data/pg_hba.conf").write_text(rules)
        server.stop()
        server.start()
        yield server


def test_the_page_leads_to_a_running_deployment(tmp_path, guarded_postgres, minio, s3):
    needs("psql")
    steps, port = PAGE.partition("## Set it up")[2].partition("\n## ")[0], servers.free_port()
    for example, ours in {
        "//postgres@": "//kfm@",
        "5432": "{database}",
        "-p 3000": "-p {ui}",
        "db.example.org": "127.0.0.1",
        "https://minio.example.org:9000": minio,
        "THE_ACCESS_KEY": servers.QUIET["AWS_ACCESS_KEY_ID"],
        "THE_SECRET_KEY": servers.QUIET["AWS_SECRET_ACCESS_KEY"],
        "/var/lib": str(tmp_path),
    }.items():
        assert example in steps
        steps = steps.replace(example, ours)
    steps = steps.replace("{database}", str(guarded_postgres.port)).replace("{ui}", str(port))
    *set_up, check = re.findall(r"```sh\n(.*?)```", steps, re.DOTALL)
    # The page must give the keys. The endpoint that nothing listens on stays, in case it gives none.
    given = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    given |= {name: servers.QUIET[name] for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED")}
    given["PATH"] = os.pathsep.join(
        [str(Path(sys.executable).parent), str(Path(servers.program("psql")).parent), given["PATH"]]
    )
    script, log = tmp_path / "page.sh", tmp_path / "log"
    script.write_text("".join(["set -e\n", *set_up, "touch ../started\nread\n", check]))
    with log.open("w") as out:
        shell = subprocess.Popen(
            ["bash", script],
            cwd=tmp_path,
            env=given,
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=out,
            start_new_session=True,
        )

    def sensors_run():
        with psycopg2.connect(f"postgresql://kfm@127.0.0.1:{guarded_postgres.port}/dagster") as connection:
            cursor = connection.cursor()
            cursor.execute("SELECT 1 FROM daemon_heartbeats WHERE daemon_type = 'SENSOR'")
            return cursor.fetchall()

    try:
        servers.wait_for(
            lambda: (tmp_path / "started").exists() or shell.poll() is not None, "the steps", PATIENCE
        )
        assert shell.poll() is None, log.read_text()
        servers.wait_for(
            lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/server_info"), "the UI", PATIENCE
        )
        servers.wait_for(sensors_run, "the daemon", PATIENCE)
        shell.communicate(b"\n", PATIENCE)
        assert shell.returncode == 0, log.read_text()
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()

    def keys(bucket):
        return [each["Key"] for each in s3.list_objects_v2(Bucket=bucket)["Contents"]]

    [copy] = [each for each in keys("example-open-data") if each.endswith(".parquet")]
    assert urllib.request.urlopen(f"{minio}/example-open-data/{copy}").read(4) == b"PAR1"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{minio}/example-data/{keys('example-data')[0]}")
    assert not list(tmp_path.rglob("*.db"))
    assert not re.search(r"THE_\w+_PASSWORD", log.read_text())
