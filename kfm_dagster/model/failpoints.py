"""Failpoints: named points between the steps that must survive a crash. Tests stop a process there."""

from collections.abc import Callable

observers: list[Callable[[str], None]] = []


def reached(point: str) -> None:
    for observer in observers:
        observer(point)
