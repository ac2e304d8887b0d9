"""A derivation as a Mermaid flowchart."""

import re

from kfm_dagster.provenance.derivation import Derivation

_SHAPES = {"version": '["{}"]', "source": '[("{}")]', "external": '(["{}"])'}


def flowchart(derivation: Derivation) -> str:
    names = {node.id: f"n{number}" for number, node in enumerate(derivation.nodes)}
    boxes = [
        names[node.id] + _SHAPES[node.kind].format(f"{_text(str(node))}<br>{_text(node.details)}")
        for node in derivation.nodes
    ]
    arrows = [f"{names[each]} --> {names[node.id]}" for node in derivation.nodes for each in node.inputs]
    return "\n    ".join(["flowchart LR", *boxes, *arrows]) + "\n"


def _text(text: str) -> str:
    """Whatever Mermaid, Markdown or HTML could take for syntax becomes an entity code."""
    return re.sub(r"[^\w ,./\[\]-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", text)
