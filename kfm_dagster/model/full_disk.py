"""A folder that takes no more writes, as an outage of the service that it holds."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kfm_dagster.model.errors import StoreOutage, raise_alone

# Only a write meets these, so they are not about a file that was being read for it.
_NO_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


@contextmanager
def writing_to(service: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_WRITES:
            raise
        problem = f"The {service} at {folder} cannot be written: {os.strerror(error.errno)}."
        repair = "Make room on its disk, or mount that for writing, and run again."
        raise_alone(StoreOutage(problem, repair, original=error, down=True))
