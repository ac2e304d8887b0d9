"""Backing a ledger up and putting it back, with the tools that its database has for that."""

import os
import sqlite3
import subprocess
from contextlib import closing

from tests import servers


def back_up(url, file):
    if url.startswith("sqlite"):
        _copy(url.removeprefix("sqlite:///"), file)
    else:
        subprocess.run([servers.program("pg_dump"), "--clean", "--if-exists", "-f", file, url], check=True)


def put_back(url, file):
    """In place, so the connections that are open stay."""
    if url.startswith("sqlite"):
        _copy(file, url.removeprefix("sqlite:///"))
    else:
        command = [servers.program("psql"), "-q1", "-v", "ON_ERROR_STOP=1", "-o", os.devnull, "-f", file, url]
        subprocess.run(command, check=True)


def _copy(source, target):
    with closing(sqlite3.connect(source, 60)) as one, closing(sqlite3.connect(target, 60)) as other:
        one.backup(other)
