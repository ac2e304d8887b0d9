"""Real servers on loopback, for the tests and the benchmarks. Each is stopped by whoever started it."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg2

ROOT = Path(__file__).parent.parent

# No library may phone home or look for real credentials.
QUIET = {
    "AWS_ACCESS_KEY_ID": "dummy-access-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
    "GX_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
}


def program(name):
    """The path of a server's program, or None if it is not installed."""
    folders = [
        os.environ["PATH"],
        ROOT / ".tools/bin",
        "/usr/sbin",
        *sorted(Path("/usr/lib/postgresql").glob("*/bin")),
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=300):
    """Poll until `condition()` is true, and return it. An OSError counts as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if found := condition():
                return found
        except OSError:
            pass
        time.sleep(0.05)
    raise TimeoutError(f"Gave up waiting for {what}")


def _place(durable):
    """Where a server keeps its files: in memory if they need not last and there is ample room."""
    memory = Path("/dev/shm")
    return memory if not durable and memory.is_dir() and shutil.disk_usage(memory).free > 12 << 30 else None


class Postgres:
    """One that is not `durable` is quicker, and unfit for measuring."""

    def __init__(self, *, durable=True):
        self.port, self.durable = free_port(), durable
        self.folder = Path(tempfile.mkdtemp(prefix="kfm-postgres-", dir=_place(durable)))
        # Postgres refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self):
        self._run("initdb", "--auth=trust", "--username=kfm", "--no-sync", "--encoding=UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def _run(self, name, *arguments):
        command = [program(name), "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder}"
        if not self.durable:
            # Autovacuum would visit the database of every past test once a minute.
            options += " -c fsync=off -c full_page_writes=off -c autovacuum=off -c max_wal_size=128MB"
        self._run("pg_ctl", "-w", "-l", self.folder / "log", "-o", options, "start")

    def stop(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def database(self):
        """The URL of a new, empty database."""
        name = f"db_{uuid.uuid4().hex}"
        connection = psycopg2.connect(host="127.0.0.1", port=self.port, user="kfm", dbname="postgres")
        connection.autocommit = True
        connection.cursor().execute(f"CREATE DATABASE {name}")
        connection.close()
        return f"postgresql://kfm@127.0.0.1:{self.port}/{name}"


@contextmanager
def minio(*, durable=True):
    """Yield the endpoint of a MinIO server that takes the dummy keys."""
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "MINIO_ROOT_USER": QUIET["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": QUIET["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_SCANNER_SPEED": "slowest",
    }
    with tempfile.TemporaryDirectory(prefix="kfm-minio-", dir=_place(durable)) as folder:
        command = [program("minio"), "server", "--quiet", "--address", address, f"{folder}/data"]
        server = subprocess.Popen(
            command,
            env={**os.environ, **settings, "HOME": folder},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            wait_for(lambda: urllib.request.urlopen(f"http://{address}/minio/health/cluster"), "MinIO")
            yield f"http://{address}"
        finally:
            server.kill()
            server.wait()


@contextmanager
def pgbouncer(postgres, mode):
    """Yield the port of a PgBouncer in front of `postgres`."""
    port = free_port()
    settings = postgres.folder / f"pgbouncer-{port}.ini"
    settings.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=kfm\n"
        "[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = {mode}\n"
    )
    server = subprocess.Popen([program("pgbouncer"), settings], user=postgres.user, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() is None, "PgBouncer")
        yield port
    finally:
        server.kill()
        server.wait()
