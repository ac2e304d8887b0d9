"""How published versions came to be: a graph that leads back to the source files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from kfm_dagster.model.labels import Label

# Deeper lines of a tree give their depth as a number, so that a long chain stays narrow.
_DEEPEST_INDENT = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """A version of a slot, a source file, or an input that is outside the ledger or was absent.

    `name` is the dataset or the file's URI. `inputs` are the ids of the nodes that it was made from.
    """

    id: str
    kind: Literal["version", "source", "external"]
    name: str
    partition: str = ""
    version: str | None = None
    revision: str = ""
    care_label: Label | None = None
    sovereign: bool = False
    sovereignty: tuple[str, ...] = ()
    idempotency_key: str | None = None
    code_version: str | None = None
    timestamp: datetime | None = None
    branch: str | None = None
    tools: Mapping[str, str] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}[{self.partition}]" if self.partition else self.name

    @property
    def details(self) -> str:
        version = self.version or "no version"
        parts = [
            version[:19] if version.startswith("blake3:") else version,
            {"source": "source file", "external": self.version and "outside the ledger"}.get(self.kind),
            self.care_label,
            self.sovereign and "sovereign",
            self.branch and f"computed on the branch {self.branch}",
        ]
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True, slots=True)
class Derivation:
    """Each node appears once, however many paths lead to it. `roots` are the heads that were asked for."""

    roots: tuple[str, ...]
    nodes: tuple[Node, ...]


def tree(derivation: Derivation) -> Iterator[str]:
    """Lines of text, in which the inputs of each node are given once."""
    nodes, shown = {node.id: node for node in derivation.nodes}, set()
    stack = [(root, 0) for root in reversed(derivation.roots)]
    while stack:
        name, depth = stack.pop()
        node = nodes[name]
        indent = "   " * min(depth - 1, _DEEPEST_INDENT) + "<- " if depth else ""
        level = f"(depth {depth}) " if depth - 1 > _DEEPEST_INDENT else ""
        again = name in shown and node.inputs
        yield f"{indent}{level}{node}  ({node.details}){'  see above' if again else ''}".replace("\n", r"\n")
        if not again:
            shown.add(name)
            stack += [(each, depth + 1) for each in reversed(node.inputs)]
