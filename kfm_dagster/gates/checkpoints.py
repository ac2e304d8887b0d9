"""Find the suites of a Great Expectations checkpoint or validation definition.

Nothing else of it is used. Its actions, data docs and stored results would quote the data, so it never runs.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfm_dagster.gates.base import muted, read_json
from kfm_dagster.gates.suites import Rule, declared_rules, saved_rules
from kfm_dagster.model.errors import UsageError

# Each suite's rules, by its name.
Suites = Mapping[str, list[Rule]]


def has_suites(given: Any) -> bool:
    return hasattr(given, "validation_definitions") or hasattr(given, "suite")


class InContext:
    """The rules of a checkpoint or validation definition, as its data context stores them now.

    Rules that the object has, and that were not stored when it was given or since, apply as well.
    """

    def __init__(self, given: Any) -> None:
        self._given = given
        self._at_first = self._stored()

    def rules(self) -> list[Rule]:
        suites = {name: list(rules) for name, rules in self._stored().items()}
        for suite in (each.suite for each in _definitions(self._given)):
            saved = [*self._at_first.get(suite.name, ()), *suites.get(suite.name, ())]
            own = declared_rules(suite) if suite.expectations else []
            if unsaved := [each for each in own if each not in saved]:
                suites.setdefault(suite.name, []).extend(unsaved)
        return _together(suites)

    def _stored(self) -> Suites:
        given, found = self._given, dict[str, list[Rule]]()
        try:
            with muted("great_expectations"):
                suites = _stored_suites(given)
        except UsageError:
            raise
        except Exception as error:
            # Its text may quote the context's settings.
            raise UsageError(
                f"{given.name} cannot be read from its data context ({type(error).__name__}). Check that "
                "it and its suites are still stored there, and that Great Expectations can load them."
            ) from None
        for suite in suites:
            if not suite.expectations:
                raise UsageError(f"The suite {suite.name} would pass anything. Give it at least one rule.")
            rules = found.setdefault(suite.name, [])
            rules += [each for each in declared_rules(suite) if each not in rules]
        return found


def _definitions(given: Any) -> list[Any]:
    if not (found := list(getattr(given, "validation_definitions", [given]))):
        raise UsageError(f"The checkpoint {given.name} would pass anything. Give it a validation definition.")
    return found


def _stored_suites(given: Any) -> list[Any]:
    """Only what has been saved has an id."""
    definitions = _definitions(given)
    if not any(each.id or each.suite.id for each in definitions):
        return [each.suite for each in definitions]
    context = definitions[0].data_source.data_context
    if given.id and hasattr(given, "validation_definitions"):
        definitions = _definitions(context.checkpoints.get(given.name))
    else:
        definitions = [
            context.validation_definitions.get(each.name) if each.id else each for each in definitions
        ]
    return [_whole_suite(context, each.suite.name) if each.suite.id else each.suite for each in definitions]


def _whole_suite(context: Any, name: str) -> Any:
    """Great Expectations leaves out, with no error, an expectation that it cannot load."""
    suite, store = context.suites.get(name), context.expectations_store
    if len(suite.expectations) < len(store.get(store.get_key(name=name, id=suite.id))["expectations"]):
        raise UsageError(
            f"The suite {name} has an expectation that Great Expectations cannot load. Correct it, or "
            "import its class."
        )
    return suite


def rules_at(path: Path) -> list[Rule]:
    """Of a suite's JSON, or of a checkpoint's or validation definition's in a file context."""
    match found := read_json(path):
        case {"validation_definitions": list(named)}:
            if not named:
                raise UsageError(f"{path} would pass anything. Give it a validation definition.")
            definitions = [_beside(path, "validation_definitions", each)[0] for each in named]
        case {"suite": _}:
            definitions = [found]
        case _:
            return saved_rules(found, path)
    suites = (_beside(path, "expectations", each.get("suite")) for each in definitions)
    return _together({suite["name"]: saved_rules(suite, file) for suite, file in suites})


def _beside(path: Path, folder: str, reference: Any) -> tuple[dict[str, Any], Path]:
    """What a record refers to by name, and its file."""
    match reference:
        case {"name": str(name)}:
            # The dots in a suite's name are folders.
            stem = name.replace(".", "/") if folder == "expectations" else name
            file = path.absolute().parent.parent / folder / f"{stem.lstrip('/')}.json"
            found = read_json(file) if file.exists() else None
            if isinstance(found, dict) and found.get("name") == name:
                return found, file
            raise UsageError(
                f"{path} needs {name}, which is not at {file}. Put it back. If the context keeps its stores "
                "in other folders, give Expectations the object instead of the path."
            )
    raise UsageError(f"{path} does not name its {folder} as Great Expectations 1.x does. Save it again.")


def _together(suites: Suites) -> list[Rule]:
    """Where there are several suites, each rule says which it is from."""
    several = len(suites) > 1
    return [each | {"suite": name} if several else each for name in sorted(suites) for each in suites[name]]
