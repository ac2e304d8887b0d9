"""A derivation in PROV-O: a version or file is an entity, and an operation is an activity."""

from urllib.parse import quote

from rdflib import PROV, RDF, RDFS, Graph, Literal, Namespace, URIRef

from kfm_dagster.provenance.derivation import Derivation, Node

KFM = Namespace("urn:kfm-dagster:terms:")
_CLASSES = {"version": KFM.Version, "source": KFM.SourceFile, "external": KFM.External}


def turtle(derivation: Derivation) -> str:
    return _graph(derivation).serialize(format="turtle")


def json_ld(derivation: Derivation) -> str:
    context = {"prov": str(PROV), "rdfs": str(RDFS), "kfm": str(KFM)}
    return _graph(derivation).serialize(format="json-ld", context=context) + "\n"


def _graph(derivation: Derivation) -> Graph:
    graph = Graph()
    graph.bind("kfm", KFM)
    for node in derivation.nodes:
        _add_entity(graph, node)
        if node.idempotency_key:
            _add_activity(graph, node, _iri("operation", node.idempotency_key))
    return graph


def _add_entity(graph: Graph, node: Node) -> None:
    entity = _iri("entity", node.id)
    graph.add((entity, RDF.type, PROV.Entity))
    graph.add((entity, RDF.type, _CLASSES[node.kind]))
    _describe(
        graph,
        entity,
        (RDFS.label, str(node)),
        (KFM.uri if node.kind == "source" else KFM.dataset, node.name),
        (KFM["partition"], node.partition),
        (KFM.version, node.version),
        (KFM.revision, node.revision),
        (KFM.careLabel, node.care_label and node.care_label.value),
        (KFM.sovereign, node.sovereign),
        *((KFM.authority, each) for each in node.sovereignty),
        (PROV.generatedAtTime, node.timestamp),
    )
    for each in node.inputs:
        graph.add((entity, PROV.wasDerivedFrom, _iri("entity", each)))


def _add_activity(graph: Graph, node: Node, activity: URIRef) -> None:
    graph.add((activity, RDF.type, PROV.Activity))
    graph.add((_iri("entity", node.id), PROV.wasGeneratedBy, activity))
    _describe(
        graph,
        activity,
        (KFM.key, node.idempotency_key),
        (KFM.codeVersion, node.code_version),
        (KFM.branch, node.branch),
        (KFM.sovereign, node.sovereign),
        (PROV.endedAtTime, node.timestamp),
    )
    for each in node.inputs:
        graph.add((activity, PROV.used, _iri("entity", each)))
    for tool, release in node.tools.items():
        agent = _iri("software", f"{tool}:{release}")
        graph.add((activity, PROV.wasAssociatedWith, agent))
        graph.add((agent, RDF.type, PROV.SoftwareAgent))
        graph.add((agent, RDFS.label, Literal(f"{tool} {release}")))


def _describe(graph: Graph, subject: URIRef, *facts: tuple[URIRef, object]) -> None:
    for predicate, value in facts:
        if value not in (None, ""):
            graph.add((subject, predicate, Literal(value)))


def _iri(kind: str, name: str) -> URIRef:
    return URIRef(f"urn:kfm-dagster:{kind}:{quote(name, safe=':')}")
