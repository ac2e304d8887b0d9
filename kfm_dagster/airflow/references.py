"""What our tasks put in XCom: the name of a slot, and never its value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kfm_dagster.airflow.context import OF_CONTEXT, UNSEEN
from kfm_dagster.airflow.internals import LazyXComSequence
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import Blocked
from kfm_dagster.model.reads import Kind
from kfm_dagster.model.records import Outcome, Publication, Recipe, Slot

MARK = "kfm/dataset"
_BY_ITS_TASK = (Outcome.PUBLISHED, Outcome.UNCHANGED, Outcome.REUSED)


@dataclass(frozen=True, slots=True)
class Claim:
    """What a run made a slot from, where another run may make that slot from something else."""

    slot: Slot
    arguments: str

    @classmethod
    def of(cls, engine: Engine, recipe: Recipe) -> "Claim":
        inputs = sorted([each.slot.dataset, each.slot.partition] for each in recipe.inputs)
        given = [dict(recipe.config), inputs, of_the_run(recipe)]
        return cls(recipe.slot, engine.store.keyed_digest(given, create=True))


def of_the_run(recipe: Recipe) -> list[str]:
    """What the body took from its run's context. Where that could not be seen, the result stands for it."""
    return [
        each.digest if each.kind is Kind.SETTING else recipe.result or ""
        for each in recipe.reads or ()
        if each.kind in (Kind.SETTING, Kind.OPAQUE) and each.name.startswith((OF_CONTEXT, UNSEEN))
    ]


@dataclass(frozen=True, slots=True, kw_only=True)
class Reference:
    """`claims` are those of the slot and of what it was built from. `content` stands for the head's bytes."""

    slot: Slot
    mapped: bool = False
    dag_id: str = ""
    content: str = ""
    claims: tuple[Claim, ...] = ()

    def as_xcom(self) -> dict[str, Any]:
        return {
            MARK: self.slot.dataset,
            "kfm/partition": self.slot.partition,
            "kfm/mapped": self.mapped,
            "kfm/made_by": [self.dag_id, self.content],
            "kfm/claims": [[each.slot.dataset, each.slot.partition, each.arguments] for each in self.claims],
        }

    @classmethod
    def of(cls, value: object) -> "Reference | None":
        if not (isinstance(value, Mapping) and MARK in value):
            return None
        dag_id, content = value["kfm/made_by"]
        return cls(
            slot=Slot(value[MARK], value["kfm/partition"]),
            mapped=value["kfm/mapped"],
            dag_id=dag_id,
            content=content,
            claims=tuple(Claim(Slot(*slot), arguments) for *slot, arguments in value["kfm/claims"]),
        )


def dag_of(engine: Engine, head: Publication) -> str | None:
    """The DAG whose task made the head. A run of any other may have relabelled it since."""
    found = [head] if head.outcome in _BY_ITS_TASK else versions.publications(engine, head.slot)
    runs = [each.run_id or "" for each in found if each.key == head.key and each.outcome in _BY_ITS_TASK]
    return runs[-1].partition("/")[0] if runs and "/" in runs[-1] else None


def content_of(engine: Engine, head: Publication | None) -> str:
    """A checksum in XCom would let anyone test a guess at protected data."""
    return engine.store.keyed_digest(head.artifact.checksum, create=True) if head and head.artifact else ""


def references_in(value: object) -> list[Reference]:
    """Those of one result, or of all a mapped task's. Any other value has none."""
    items = value[:] if isinstance(value, LazyXComSequence | list) else [value]
    found = [Reference.of(each) for each in items]
    return [each for each in found if each] if all(found) else []


def refuse_replaced(engine: Engine, references: Sequence[Reference]) -> None:
    """A newer head is welcome, unless it answers another question than the one that this run asked."""
    claims = {claim for each in references for claim in each.claims}
    heads = versions.heads(engine, {each.slot for each in references} | {each.slot for each in claims})
    for claim in claims:
        if claim.slot in heads and Claim.of(engine, heads[claim.slot][1].recipe) != claim:
            raise Blocked(
                f"{claim.slot} now holds what another run made from other arguments. Give its task a "
                'partition= that tells those runs apart, such as "{{ ds }}", or clear that task too.'
            )
    for each in (each for each in references if each.slot in heads):
        head, _ = heads[each.slot]
        if content_of(engine, head) == each.content:
            continue
        if (dag_id := dag_of(engine, head)) not in (None, each.dag_id):
            raise Blocked(
                f"{each.slot} now holds what the DAG {dag_id} made, and not this run's result. Give one of "
                "the two tasks a dataset_id= of its own, or clear that task too."
            )
