"""Reading our DCAT files back, and validating them against our SHACL shapes. Nothing is fetched."""

from collections import defaultdict
from functools import cache
from importlib.resources import files

from rdflib import DCAT, DCTERMS, RDF, SH, Graph
from rdflib.term import Node

from kfm_dagster.provenance.json_schemas import InvalidDocument
from kfm_dagster.provenance.listing import DCAT_KEY

# Links are relative, so they need some base. This one names no place.
_BASE = "https://public.invalid/"


def read(key: str, data: bytes) -> Graph:
    try:
        return Graph().parse(data=data.decode(), format="turtle", publicID=_BASE + key)
    except Exception:
        # rdflib's parser has no one error for bad text.
        raise InvalidDocument("it is not Turtle") from None


def conforming(key: str, data: bytes) -> Graph:
    """The graph of the public file `key`, if it fits the shapes."""
    import pyshacl

    graph = read(key, data)
    if key != DCAT_KEY:
        # A dataset's own file only adds distributions to what dcat.ttl says of it.
        graph.remove((None, RDF.type, DCAT.Dataset))
    elif (None, RDF.type, DCAT.Catalog) not in graph:
        raise InvalidDocument("it has no dcat:Catalog")
    conforms, report, _ = pyshacl.validate(graph, shacl_graph=_shapes())
    if conforms:
        return graph
    broken = sorted({_rule(report, each) for each in report.subjects(RDF.type, SH.ValidationResult)})
    raise InvalidDocument(f"it breaks {', '.join(broken)}")


def downloads(graph: Graph) -> dict[str, set[str]]:
    """The public keys of the distributions, by their dataset's name as a path segment."""
    found = defaultdict(set)
    for dataset, distribution in graph.subject_objects(DCAT.distribution):
        key = str(graph.value(distribution, DCAT.downloadURL)).removeprefix(_BASE)
        found[str(dataset).partition("#dataset-")[2]].add(key)
    return found


def without_publisher(graph: Graph) -> tuple[bool, list[str]]:
    """Whether the catalogue names no publisher, and the datasets that name none."""
    catalogues, datasets = (
        [each for each in graph.subjects(RDF.type, kind) if (each, DCTERMS.publisher, None) not in graph]
        for kind in (DCAT.Catalog, DCAT.Dataset)
    )
    return bool(catalogues), sorted(str(graph.value(each, DCTERMS.identifier)) for each in datasets)


def _rule(report: Graph, result: Node) -> str:
    said = {name: str(value) for name, value in report.predicate_objects(result)}
    rule, path = (
        said.get(each, "").replace("#", "/").rpartition("/")[2]
        for each in (SH.sourceConstraintComponent, SH.resultPath)
    )
    return rule.removesuffix("ConstraintComponent") + (f" on {path}" if path else "")


@cache
def _shapes() -> Graph:
    return Graph().parse(data=(files("kfm_dagster") / "schemas/dcat-shapes.ttl").read_text(), format="turtle")
