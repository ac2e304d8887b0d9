"""Writes a table's columns on several cores, to the very bytes that Arrow's writer gives on one.

A column's pages do not depend on where they lie. So each column is written as a file of its own, their pages
are joined, and so are their footers, with the offsets moved.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import pyarrow as pa

from kfm_dagster.store.codecs import thrift

# Makes Arrow's writer, from where it writes and a schema.
Writer = Callable[[Any, Any], Any]

_MAGIC = b"PAR1"
# The numbers of the fields, in Parquet's FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_ROWS, _GROUPS = 3, 4
_CHUNKS, _GROUP_OFFSET, _GROUP_SIZES = 1, 5, (2, 6)
_METADATA = 3
_PAGE_OFFSETS = (9, 11)


def write(table: Any, out: Any, writer: Writer, group_rows: int, threads: int) -> None:
    """The table must have a row and a column."""
    starts, width = range(0, table.num_rows, group_rows), table.num_columns
    parts = (table.select([at]).slice(start, group_rows) for start in starts for at in range(width))
    groups: list[thrift.Struct] = []
    out.write(_MAGIC)
    written = 0
    with ThreadPoolExecutor(threads) as pool:
        tasks = (pool.submit(_encoded, each, writer) for each in parts)
        for number, (pages, footer) in enumerate(_in_order(tasks, ahead=2 * threads)):
            [group] = footer[_GROUPS][1][1]
            for chunk in group[_CHUNKS][1][1]:
                for field in _PAGE_OFFSETS & chunk[_METADATA][1].keys():
                    chunk[_METADATA][1][field][1] += written
            if number % width:
                groups[-1][_CHUNKS][1][1].extend(group[_CHUNKS][1][1])
                for field in _GROUP_SIZES:
                    groups[-1][field][1] += group[field][1]
            else:
                group[_GROUP_OFFSET][1] += written
                groups.append(group)
            out.write(pages)
            written += len(pages)
    _, footer = _encoded(table.slice(0, 0), writer)
    footer[_ROWS][1] = table.num_rows
    footer[_GROUPS][1] = (footer[_GROUPS][1][0], groups)
    data = thrift.dumps(footer)
    out.write(data + len(data).to_bytes(4, "little") + _MAGIC)


def _in_order(tasks: Iterator[Future[Any]], ahead: int) -> Iterator[Any]:
    """Only so many results wait in memory."""
    waiting = deque(islice(tasks, ahead))
    while waiting:
        yield waiting.popleft().result()
        waiting.extend(islice(tasks, 1))


def _encoded(table: Any, writer: Writer) -> tuple[memoryview, thrift.Struct]:
    """The pages and the footer of a file that has just this table, as one row group."""
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema) as file:
        if table.num_rows:
            file.write_table(table, row_group_size=table.num_rows)
    data = memoryview(sink.getvalue()).cast("B").toreadonly()
    end = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[len(_MAGIC) : end], thrift.loads(bytes(data[end:-8]))
