"""Signs in code of what it reads and writes, for where watching it is not enough."""

import dis
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from kfm_dagster.model.reads import Kind, Place

QUOTED = re.compile(r"""['"]([^'"\n]+)['"]""")
WRITING_SQL = re.compile(
    r"(^|[;)])\s*((insert|replace|merge)\s+(or\s+\w+\s+)?into|update\s+\S+\s+set|delete\s+from|truncate\s+table"
    r"|(create|drop|alter)\s+(or\s+replace\s+)?(table|view|schema|index))\b",
    re.IGNORECASE | re.MULTILINE,
)
WRITING_METHODS = {"to_sql", "write_database", "to_postgis", "to_gbq", "insert_rows", "bulk_load"}
# Calls whose text can name a global: a pandas query, SQL over the caller's tables, a model's formula.
EVALUATES_TEXT = {"query", "eval", "evaluate", "sql", "execute", "SQLContext", "sqldf", "from_query"}
TAKES_A_FORMULA = {
    "ols",
    "wls",
    "glm",
    "logit",
    "mixedlm",
    "from_formula",
    "dmatrix",
    "dmatrices",
    "model_matrix",
}
TABLE_LIBRARIES = {"pandas", "polars", "pyarrow", "numpy", "geopandas", "duckdb", "_duckdb"}
ASKS_THE_ENVIRONMENT = {"environ", "getenv", "EnvVar", "expandvars"}
ASKS_FOR_TIMES = {"st_mtime", "st_mtime_ns", "getmtime", "st_ctime", "getctime"}
USES_LOCAL_TIME = {"fromtimestamp", "astimezone", "localtime", "mktime", "tzlocal", "get_localzone"}
DATABASE_LIBRARIES = {"sqlite3", "duckdb", "sqlalchemy", "psycopg", "psycopg2", "pymysql"}
# Clients in compiled code, which no spy sees.
UNSEEN_CLIENTS = {
    *("pyodbc", "MySQLdb", "oracledb", "cx_Oracle", "pymssql", "connectorx", "adbc_driver_manager"),
    *(
        "adbc_driver_postgresql",
        "adbc_driver_sqlite",
        "apsw",
        "grpc",
        "pycurl",
        "confluent_kafka",
        "deltalake",
    ),
}
# Readers in compiled code, which no spy sees. With one of these, a folder that the code names counts whole.
UNSEEN_READERS = {"netCDF4", "cv2", "osgeo", "fiona", "lxml", "tables", "fitz", "pymupdf", "soundfile"}

_CLOCKS = {"now", "today", "utcnow"}
_MOST_FOLDERS = 16


def clock_in(code: CodeType, called: Iterable[str], names_pandas: bool) -> str | None:
    """How the code asks for the time. `called` are the dotted names that it takes from libraries.

    Two calls of `time.time` in one function are taken for a stopwatch.
    """
    for dotted in called:
        *owners, last = dotted.split(".")
        if asked := _CLOCKS.intersection([*owners, last]):
            return f"{min(asked)}()"
        if owners == ["time"] and last in ("strftime", "localtime", "gmtime", "ctime"):
            return f"time.{last}()"
        if owners == ["time"] and last in ("time", "time_ns"):
            steps = pairwise(dis.get_instructions(code))
            if sum(a.argval == last and b.argval != last and "LOAD" in a.opname for a, b in steps) < 2:
                return f"time.{last}()"
    makes_times = names_pandas and {"Timestamp", "to_datetime", "datetime64"}.intersection(code.co_names)
    spoken = [each for each in code.co_consts if each in ("now", "today")] if makes_times else []
    return f'"{spoken[0]}"' if spoken else None


def texts_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from texts_in(each)


def variables_named(texts: Iterable[str]) -> set[str]:
    """A name that ends in `*` stands for all that begin so."""
    found = set()
    for text in texts:
        if re.fullmatch(r"[A-Z][A-Z0-9_]+", text):
            found.add(f"{text}*" if text.endswith("_") else text)
        found.update(re.findall(r"[$\{]\s*([A-Z][A-Z0-9_]+)", text))
    return found


def paths_named(texts: Collection[str], starts: Iterable[str], *, folders: bool) -> set[Place]:
    """The files that the texts name, from any of the starts or from a folder that another text names."""
    words = {word for text in texts for word in (text, *QUOTED.findall(text)) if 0 < len(word) < 256}
    words = {word for word in words if "\n" not in word and "\0" not in word and word.strip("./*")}
    bases = set(starts)

    def joined(some: Iterable[str]) -> set[str]:
        return {os.path.normpath(os.path.join(base, each)) for base in bases for each in some}

    named = sorted(filter(os.path.isdir, joined(words)))[:_MOST_FOLDERS]
    found: set[Place] = set()
    if folders:
        parents = filter(
            os.path.isdir,
            joined(
                os.path.dirname(each) for each in words if "/" in each and "." not in os.path.basename(each)
            ),
        )
        whole = [*named, *(each for each in parents if not os.path.splitext(each)[1])]
        found |= {
            (Kind.FILES, each) for each in whole if not any(f"{b}/".startswith(f"{each}/") for b in bases)
        }
    bases.update(named)
    for path in joined(each for each in words if re.search(r"[\w*]\.\w", each)):
        if os.path.isfile(path):
            found.add((Kind.FILE, path))
        elif folders and "*" in path and glob.glob(path, recursive=True):
            found.add((Kind.FILES, path))
    return found
