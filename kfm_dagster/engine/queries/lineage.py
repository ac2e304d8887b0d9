"""Walking the ledger from published heads back to the source files."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import history
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import LedgerError
from kfm_dagster.model.keys import digest
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Input, Publication, Revision, Slot
from kfm_dagster.model.snapshots import each_file
from kfm_dagster.provenance.derivation import Derivation, Node
from kfm_dagster.sources.web import shown


def trace(engine: Engine, wanted: Iterable[Slot]) -> Derivation:
    """Follow each input to the operation whose result was read, which need not be today's head."""
    with engine.session() as session:
        latest = history.latest(session, wanted)
        return _trace(session, [latest[slot] for slot in sorted(latest)])


def _trace(session: Session, heads: Sequence[Publication]) -> Derivation:
    roots = [
        Input(
            argument="",
            slot=each.slot,
            version=each.artifact.checksum,
            key=each.key,
            protection=each.protection,
        )
        for each in heads
        if each.artifact
    ]
    nodes: dict[str, Node] = {}
    waiting = deque(roots)
    while waiting:
        read = waiting.popleft()
        if _id(read) in nodes:
            continue
        node = nodes[_id(read)] = _node(read, _protection(session, read))
        if read.key is None:
            continue
        operation = history.operation(session, read.key)
        if operation is None:
            raise LedgerError(f"The ledger has lost operation {read.key} of {read.slot}. See: kfm verify")
        recipe = operation.recipe
        files = [_file(each, node) for each in each_file(recipe.source)]
        nodes[node.id] = replace(
            node,
            code_version=recipe.code_version,
            timestamp=operation.at,
            branch=operation.branch,
            tools=operation.tools,
            inputs=tuple(dict.fromkeys([*(file.id for file in files), *map(_id, recipe.all_inputs)])),
        )
        nodes |= {file.id: file for file in files if file.sovereign or file.id not in nodes}
        waiting += recipe.all_inputs
    return Derivation(tuple(map(_id, roots)), tuple(nodes.values()))


def _id(read: Input) -> str:
    return read.key or digest([read.slot.dataset, read.slot.partition, read.version])


def _protection(session: Session, read: Input) -> Protection:
    """As it was when it was read, or today's if those bytes are still the head and that is stricter."""
    latest = history.version(session, read.slot, None, None) if read.key else None
    if latest and latest.artifact and latest.artifact.checksum == read.version:
        return combined([read.protection, latest.protection])
    return read.protection


def _node(read: Input, protection: Protection) -> Node:
    return Node(
        id=_id(read),
        kind="version" if read.key else "external",
        name=read.slot.dataset,
        partition=read.slot.partition,
        version=read.version,
        care_label=protection.label,
        sovereign=bool(protection.sovereignty),
        sovereignty=protection.sovereignty,
        idempotency_key=read.key,
    )


def _file(source: Revision, reader: Node) -> Node:
    uri, checksum = shown(source.uri), source.snapshot.checksum if source.snapshot else None
    return Node(
        id=digest([uri, checksum]),
        kind="source",
        name=uri,
        version=checksum,
        revision=source.revision,
        care_label=source.care_label,
        sovereign=reader.sovereign,
        sovereignty=reader.sovereignty,
    )
