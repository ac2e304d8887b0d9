"""Find the stored result, if any, that today's recipe and reads would give again."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kfm_dagster.engine import previous
from kfm_dagster.engine.reads import Comparison, Reads
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.model import keys
from kfm_dagster.model.reads import Kind
from kfm_dagster.model.records import Operation, Outcome, Recipe
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class Found:
    """A result of today's recipe, and how its reads compare. It is `overwritten` if a later body undid it."""

    operation: Operation
    comparison: Comparison
    overwritten: bool = False

    @property
    def is_hit(self) -> bool:
        return self.comparison.holds and not self.overwritten


@dataclass(frozen=True, slots=True)
class Search:
    reads: Reads
    reader: Reader
    state: SlotState
    head: Operation | None

    def aligned(self, recipe: Recipe) -> Recipe:
        """The recipe under the head's code version, if only a library or an unstable global moved that."""
        head, definition = self.head, self.reads.definition
        if not (head and head.stable_code) or head.recipe.code_version == recipe.code_version:
            return recipe
        then = {each.place: each.digest for each in head.recipe.reads or ()}
        now = self.reads.surroundings.in_code
        moved = any(then.get(place) != now[place] for place in now if place[0] in (Kind.LIBRARY, Kind.GLOBAL))
        same = moved and head.stable_code == definition.stable_code
        return replace(recipe, code_version=head.recipe.code_version) if same else recipe

    def closest(self, recipe: Recipe, key: str, *, volatile: bool) -> Found | None:
        """A hit, or else the latest result of this recipe, which tells why there is none."""
        missed: dict[str, Found] = {}
        for operation in self._results(recipe, key, earlier=not volatile):
            if operation.key not in missed and self._stands(operation, recipe):
                found = missed[operation.key] = self.judged(operation, recipe)
                if found.is_hit and not volatile:
                    return found
        last = missed.get(self.state.ran or "") or missed.get(self.head.key if self.head else "")
        return last or next((each for each in missed.values() if each.comparison.unrecorded), None)

    def _stands(self, operation: Operation, recipe: Recipe) -> bool:
        """A result that was built on its slot's own version never comes back by itself."""
        head, waiting = self.head, self.state.waiting
        if not previous.is_used_by(operation) or (head and head.key == operation.key):
            return True
        if waiting and waiting.operation.key == operation.key:
            return True
        if not self.state.bars(operation):
            return False
        then, now = (
            operation.recipe.previous,
            previous.base(self.reads, self.reader, self.state, head, recipe),
        )
        return (then and then.version) == (now and now.version)

    def judged(self, operation: Operation, recipe: Recipe) -> Found:
        passing = self.reads.lasts_until_next_body(operation)
        overwritten = passing and self.last_result(recipe) != operation.key
        return Found(operation, self.reads.compare(operation, recipe), overwritten)

    def last_result(self, recipe: Recipe) -> str:
        return self.reader.last_result(recipe.slot) if self.state.ran is None else self.state.ran

    def _results(self, recipe: Recipe, key: str, *, earlier: bool) -> Iterator[Operation]:
        head, waiting = self.head, self.state.waiting
        if head and keys.recipe_key_of(head) == key:
            yield head
        # A held result counts as known, so that it stays as it was shown.
        if waiting and waiting.outcome is Outcome.HELD and keys.recipe_key_of(waiting.operation) == key:
            yield waiting.operation
        if self.state.ran and not (head and head.key == self.state.ran):
            last = self.reader.operation(self.state.ran)
            yield from [last] if last and keys.recipe_key_of(last) == key else []
        if earlier and self.state.position:
            yield from self.reader.results_of(recipe.slot, key)
            if self.reads.engine.branch:
                yield from self.reader.unpublished_results_of(recipe.slot, key)
            yield from self._staged(recipe, key)

    def _staged(self, recipe: Recipe, key: str) -> Iterator[Operation]:
        """A staged result becomes an operation on today's source and inputs, with their labels."""
        offers = [each for each in self.state.offers if each.recipe_key == key]
        for offered in self.reader.offered(recipe.slot, offers):
            then = offered.recipe
            now = replace(recipe, reads=then.reads, loaded=self.reads.loaded(then.loaded), result=then.result)
            yield self.reader.operation(offered.key) or replace(offered, recipe=now)
