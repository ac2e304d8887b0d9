"""A gate that checks a document against a JSON Schema."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin, urlsplit

from kfm_dagster.gates.base import GateError, NotFinite, document, gate_name, quotable, read_json
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict

SHOWN = 10


class JsonSchema:
    """Checks JSON against a schema, given as a mapping or a path. Nothing is fetched.

    A relative `$ref` is a file beside its schema. Any other is the `$id` of one of the files in `references`.
    """

    def __init__(
        self,
        schema: Mapping[str, Any] | str | os.PathLike[str],
        *,
        references: Sequence[str | os.PathLike[str]] = (),
        name: str = "json_schema",
    ) -> None:
        self.name = gate_name(name)
        self._schema = dict(schema) if isinstance(schema, Mapping) else Path(schema)
        self._references = [Path(each) for each in references]

    def fingerprint(self) -> str:
        return digest(["json_schema", 2, list(self._schemas().values())])

    def check(self, candidate: Candidate) -> Verdict:
        value = candidate.value
        try:
            instance = document(value, self.name)
        except NotFinite:
            return Verdict(False, "the document is not JSON: it holds NaN or an infinite number")
        except ValueError:
            return Verdict(False, "the document is not JSON")
        errors = self._errors(instance)
        if not errors:
            return Verdict(True, "the document matches the schema")
        counts = Counter(map(_rule, errors))
        rules = [f"{count} fail {rule}" for rule, count in counts.most_common(SHOWN)]
        first = f"; the first is at {errors[0].json_path}" if quotable(candidate) else ""
        return Verdict(
            False, f"{len(errors)} parts of the document break the schema: {'; '.join(rules)}{first}"
        )

    def _errors(self, instance: Any) -> list[Any]:
        import jsonschema
        from referencing import Registry, Resource
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import specification_with

        schemas = self._schemas()
        uri, root = next(iter(schemas.items()))
        kind = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
        dialect = specification_with(kind.META_SCHEMA["$schema"])
        try:
            for schema in schemas.values():
                jsonschema.validators.validator_for(schema, kind).check_schema(schema)
            # A registry of our own has no way to retrieve, unlike jsonschema's default.
            registry: Any = Registry().with_resources(
                (address, Resource.from_contents(schema, dialect)) for address, schema in schemas.items()
            )
            validator = kind({"$ref": uri}, registry=registry, format_checker=_formats(kind))
            return list(validator.iter_errors(instance))
        except jsonschema.SchemaError as error:
            raise GateError(f"The schema of {self.name} is invalid: {error.message}. Correct it.") from None
        except Unresolvable as error:
            raise GateError(
                f"The schema of {self.name} refers to {error.ref}, which is never fetched. "
                "Save it, and list the file in references."
            ) from None

    def _schemas(self) -> dict[str, Any]:
        """The schema, and then all that it refers to, by the address that a reference gives."""
        found: dict[str, Any] = {}
        for source in (self._schema, *self._references):
            path = source.resolve() if isinstance(source, Path) else Path("schema").resolve()
            schema = read_json(source) if isinstance(source, Path) else source
            _collect(schema, path, path.as_uri(), found)
        return found


def _formats(kind: Any) -> Any:
    """The formats of the latest draft, and any that the schema's own draft defines differently."""
    import jsonschema

    formats = jsonschema.FormatChecker(())
    formats.checkers = jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers | kind.FORMAT_CHECKER.checkers

    def as_uri(name: str) -> Callable[[object], bool]:
        # RFC 3987 maps an IRI to a URI by percent-encoding what is not ASCII.
        return lambda text: (
            not isinstance(text, str)
            or formats.conforms(
                re.sub("[\xa0-\ud7ff\ue000-\U0010ffff]", lambda found: quote(found[0]), text), name
            )
        )

    formats.checks("iri")(as_uri("uri"))
    formats.checks("iri-reference")(as_uri("uri-reference"))
    return formats


def _collect(schema: Any, path: Path, uri: str, found: dict[str, Any]) -> None:
    base = urldefrag(urljoin(uri, str(schema.get("$id", "")))).url if isinstance(schema, dict) else uri
    known = base in found
    found.setdefault(base, schema)
    found.setdefault(uri, schema)
    for reference in () if known else _references(schema):
        file = (path.parent / unquote(reference)).resolve()
        if reference and not urlsplit(reference).scheme and file.is_file():
            _collect(read_json(file), file, urljoin(base, reference), found)


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for key, child in node.items():
            if key in ("$ref", "$dynamicRef") and isinstance(child, str):
                yield urldefrag(child).url
            yield from _references(child)
    elif isinstance(node, list):
        for child in node:
            yield from _references(child)


def _rule(error: Any) -> str:
    """Where the rule stands in the schema. jsonschema's own message quotes the document."""
    place = "/".join(map(str, error.absolute_schema_path))
    if error.validator == "required":
        return f"{place} ({', '.join(name for name in error.validator_value if name not in error.instance)})"
    return place
