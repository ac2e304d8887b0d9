"""Validating our JSON documents. Every schema is ours or comes with pystac, and none is fetched."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.jsonschema import DRAFT7

_STAC = "urn:kfm-dagster:stac"


class InvalidDocument(ValueError):
    """A document of ours does not fit its schema or shapes. The text says where, and quotes no value."""


def parsed(schema: str, data: bytes) -> dict[str, Any]:
    """The document, if it fits its schema."""
    try:
        document: dict[str, Any] = json.loads(data, parse_constant=int)
    except (ValueError, RecursionError):
        raise InvalidDocument("it is not JSON") from None
    check(schema, document)
    return document


def check(schema: str, document: object) -> None:
    """`schema` is a record's, such as "audit", or "stac/" and a kind."""
    if (error := best_match(_validator(schema).iter_errors(document))) is None:
        return
    if error.validator == "required":
        missing = next(each for each in error.validator_value if each not in error.instance)
        raise InvalidDocument(f"{error.json_path} lacks {missing}")
    raise InvalidDocument(f"{error.json_path} breaks the rule `{error.validator}`")


@cache
def _validator(schema: str) -> Any:
    name, _, kind = schema.partition("/")
    content = json.loads((files("kfm_dagster") / "schemas" / f"{name}.json").read_bytes())
    if not kind:
        return Draft202012Validator(
            content, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
        )
    from pystac.validation.local_validator import get_local_schema_cache

    known = {**get_local_schema_cache(), _STAC: content}
    registry: Any = Registry().with_resources((url, DRAFT7.create_resource(it)) for url, it in known.items())
    return Draft7Validator(
        {"$ref": f"{_STAC}#/definitions/{kind}"},
        registry=registry.crawl(),
        format_checker=Draft7Validator.FORMAT_CHECKER,
    )
