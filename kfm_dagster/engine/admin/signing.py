"""Gathering the approvers' signatures for a decision."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.governance.signatures import sign, signer
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.names import counted, slot_path
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Quorum
from kfm_dagster.model.state import SlotState

_NAMED = re.compile(r"-([0-9a-f]{16})\.json")


@dataclass(frozen=True, slots=True)
class Request:
    """What approvers sign. They need only `statement`, and no access to the ledger."""

    slot: Slot
    statement: str
    quorums: tuple[Quorum, ...]

    @classmethod
    def to(cls, action: str, slot: Slot, quorums: Sequence[Quorum], **terms: Any) -> "Request":
        said = {"action": action, "dataset": slot.dataset, "partition": slot.partition or None, **terms}
        return cls(slot, json.dumps(said, indent=2) + "\n", tuple(quorums))

    @property
    def digest(self) -> str:
        return sha256(self.statement)[-16:]

    @property
    def file_name(self) -> str:
        return f"{slot_path(self.slot).replace('/', '-').removesuffix('-_')}-{self.digest}.json"


@dataclass(frozen=True, slots=True)
class Signing:
    """Private keys to sign with here, and signatures that were made elsewhere, by their files' names."""

    keys: Sequence[Path] = ()
    signatures: Mapping[str, str] = field(default_factory=dict)

    def of(self, request: Request) -> list[str]:
        named = ((_NAMED.search(name), text) for name, text in self.signatures.items())
        given = [text for digest, text in named if digest is None or digest[1] == request.digest]
        return [*given, *(sign(request.statement, key) for key in self.keys)]


@dataclass(frozen=True, slots=True)
class Signed:
    """`decision` has the signatures so far. It may be taken if nothing is `missing`."""

    decision: Decided
    missing: str | None


def gather(request: Request, state: SlotState, signing: Signing, decision: Decided, asked: Asked) -> Signed:
    """If signatures are missing, the decision is to put those that were given on record."""
    if not request.quorums:
        if signing.keys or signing.signatures:
            raise Refused(
                f"{request.slot.dataset} has no approvers, so nothing checks a signature. Give none."
            )
        return Signed(decision, None)
    earlier = [text for each in state.decisions("sign", request.digest) for text in each.signatures]
    known, given = (
        signers(request.statement, each, request.quorums) for each in (earlier, signing.of(request))
    )
    missing, said = lacking(request.quorums, known | given), request.statement
    if missing is None:
        signatures = tuple((known | given).values())
        return Signed(replace(decision, statement=said, signatures=signatures, quorums=request.quorums), None)
    if not given:
        wrong = "None of the signatures is an approver's, for this very result. "
        raise Refused(
            f"{wrong if signing.keys or signing.signatures else ''}{request.slot} needs {missing}. "
            "Sign here with --key FILE, or write what must be signed with --request DIR."
        )
    noted = replace(asked.to("sign", request.digest), target=request.slot, statement=said)
    return Signed(replace(noted, signatures=tuple(given.values())), missing)


def signers(statement: str, signatures: Sequence[str], quorums: Sequence[Quorum]) -> dict[str, str]:
    """The approvers' signatures among these, by key."""
    keys = sorted({key for each in quorums for key in each.keys})
    return {key: each for each in signatures if (key := signer(statement, each, keys))}


def lacking(quorums: Sequence[Quorum], signed: Mapping[str, str]) -> str | None:
    short = {each.dataset: each.needed - len(signed.keys() & set(each.keys)) for each in quorums}
    return (
        " and ".join(
            f"{counted(count, 'more signature')} from the approvers of {dataset}"
            for dataset, count in short.items()
            if count > 0
        )
        or None
    )
