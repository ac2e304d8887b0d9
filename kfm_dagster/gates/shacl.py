"""A gate that checks a JSON-LD document against SHACL shapes."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfm_dagster.gates.base import GateError, document, gate_name, muted, quotable, read_json, read_rules
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict

_BASE = "https://document.invalid/"


class Shacl:
    """Checks JSON-LD against the shapes in a Turtle or JSON-LD file. Nothing is fetched.

    `contexts` maps each context address that a document may name to a local copy.
    """

    def __init__(
        self,
        shapes: str | os.PathLike[str],
        *,
        contexts: Mapping[str, str | os.PathLike[str]] | None = None,
        name: str = "shacl",
    ) -> None:
        self.name = gate_name(name)
        self._shapes = Path(shapes)
        self._contexts = {address: Path(path) for address, path in (contexts or {}).items()}

    def fingerprint(self) -> str:
        contexts = {address: read_json(path) for address, path in self._contexts.items()}
        return digest(["shacl", read_rules(self._shapes), contexts])

    def check(self, candidate: Candidate) -> Verdict:
        import pyshacl
        from rdflib import SH

        value = candidate.value
        with muted("rdflib"), muted("pyshacl-validate"):
            shapes = self._shapes_graph()
            try:
                data = self._graph(document(value, self.name), quotable(candidate))
            except (ValueError, TypeError, AttributeError):
                return Verdict(False, "the document is not JSON-LD")
            if not any(shape.focus_nodes(data) for shape in pyshacl.ShapesGraph(shapes).shapes):
                return Verdict(False, "no shape applies to the document; check its @context and @type")
            conforms, report, _ = pyshacl.validate(data, shacl_graph=shapes)
        if isinstance(report, Exception):
            raise GateError(f"pyshacl could not apply {self._shapes}. Check its SPARQL constraints.")
        if conforms:
            return Verdict(True, "the document conforms to the shapes")
        results = list(report.objects(None, SH.result))
        counts = Counter(_rule(report, result, shapes) for result in results)
        mild = all(report.value(each, SH.resultSeverity) in (SH.Warning, SH.Info) for each in results)
        message = "; ".join(f"{count} fail {rule}" for rule, count in sorted(counts.items()))
        return Verdict(False, f"the document breaks the shapes: {message}", "warn" if mild else "reject")

    def _shapes_graph(self) -> Any:
        from rdflib import OWL, SH, Graph

        if self._shapes.suffix in (".json", ".jsonld"):
            shapes = self._graph(read_json(self._shapes), True)
        else:
            try:
                shapes = Graph().parse(data=read_rules(self._shapes), format="turtle", publicID=_BASE)
            except SyntaxError:
                raise GateError(f"{self._shapes} is not Turtle. Correct it.") from None
        queries = [*shapes.objects(None, SH.select), *shapes.objects(None, SH.ask)]
        remote = any(re.search(r"(?i)(?<![\w:?$/#])(SERVICE|FROM)\b", query) for query in queries)
        if remote or (None, OWL.imports, None) in shapes:
            raise GateError(
                f"{self._shapes} uses owl:imports, SERVICE or FROM, and nothing is fetched. "
                "Put all the shapes in this one file."
            )
        return shapes

    def _graph(self, data: Any, quote: bool) -> Any:
        from rdflib import Dataset, Graph

        dataset = Dataset()
        dataset.parse(data=json.dumps(self._inlined(data, quote)), format="json-ld", base=_BASE)
        graph = Graph()
        for subject, predicate, value, _ in dataset.quads():
            graph.add((subject, predicate, value))
        return graph

    def _inlined(self, node: Any, quote: bool) -> Any:
        """The document with each context's address replaced by its content, which rdflib would fetch."""
        if isinstance(node, list):
            return [self._inlined(item, quote) for item in node]
        if not isinstance(node, dict):
            return node
        own = {
            key: self._context(child, quote) if key == "@context" else self._inlined(child, quote)
            for key, child in node.items()
            if key != "@import"
        }
        return {**self._context(node["@import"], quote), **own} if "@import" in node else own

    def _context(self, context: Any, quote: bool) -> Any:
        if isinstance(context, list):
            return [self._context(item, quote) for item in context]
        if not isinstance(context, str):
            return self._inlined(context, quote)
        if context not in self._contexts:
            raise GateError(
                f"The document names {context if quote else 'a context'}, which is never fetched. "
                f"Save it, and add it to the contexts of the gate {self.name}."
            )
        copy = read_json(self._contexts[context])
        return self._context(copy.get("@context", copy), quote)


def _rule(report: Any, result: Any, shapes: Any) -> str:
    from rdflib import SH, URIRef

    constraint = str(report.value(result, SH.sourceConstraintComponent)).rpartition("#")[2]
    # The result's own path can be a key of the document; the shape's cannot.
    shape = report.value(result, SH.sourceShape)
    subject = shapes.value(shape, SH.path) or shape
    return constraint.removesuffix("ConstraintComponent") + (
        f" on {subject}" if isinstance(subject, URIRef) else ""
    )
