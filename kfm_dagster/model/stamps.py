"""A local file's stamp: what its metadata says, and whether that can stand for its bytes."""

import os

SECOND = 10**9
# Kernels stamp files from a clock that ticks every 16 ms at worst. FAT counts in steps of two seconds.
FINE_TICK, COARSE_TICK = SECOND // 50, 2 * SECOND + SECOND // 50


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def is_settled(status: os.stat_result, now: int) -> bool:
    """Whether any write after `now` must give other times. One within the same tick would not."""
    changed, modified = status.st_ctime_ns, status.st_mtime_ns
    return now - changed > _tick(changed) and abs(now - modified) > _tick(modified)


def _tick(at: int) -> int:
    return FINE_TICK if at % SECOND else COARSE_TICK
