"""The tests have a server, a database and a folder for reports of their own."""

import os
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=ROOT / "downloads")
    )
    Thread(target=server.serve_forever, daemon=True).start()
    folder = TemporaryDirectory()
    config.add_cleanup(server.shutdown)
    config.add_cleanup(folder.cleanup)
    os.environ["RIVERS_SERVER"] = f"http://127.0.0.1:{server.server_port}"
    os.environ["RIVERS_DATABASE"] = f"{folder.name}/rivers.duckdb"
    os.environ["RIVERS_REPORTS"] = f"{folder.name}/reports"
    if not (ROOT / "warehouse/target/manifest.json").exists():
        subprocess.run(["dbt", "parse", "--quiet"], cwd=ROOT / "warehouse", check=True)
