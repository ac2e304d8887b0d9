"""What may not run on a branch, since it could write somewhere else."""

from collections.abc import Sequence

from kfm_dagster.engine.definition import Definition
from kfm_dagster.model.names import listed
from kfm_dagster.model.reads import Kind, Read
from kfm_dagster.model.records import Operation, Recipe
from kfm_dagster.versioning.reads import signs

_OUTWARD = {Kind.DATABASE, Kind.NETWORK, Kind.SUBPROCESS, Kind.WRITES, Kind.WRITTEN, Kind.REWRITTEN}
_UNSEEN = {Kind.DATABASE, Kind.NETWORK, Kind.SUBPROCESS, Kind.OPAQUE}
# Code that uses one of these is taken to reach a server, even before it has been watched.
_CLIENTS = {
    *(signs.DATABASE_LIBRARIES - {"duckdb"}),
    *signs.UNSEEN_CLIENTS,
    *("requests", "httpx", "aiohttp", "urllib3", "socket", "smtplib", "ftplib", "paramiko", "subprocess"),
    *("boto3", "botocore", "s3fs", "gcsfs", "redis", "pymongo", "snowflake", "slack_sdk", "kafka", "pika"),
}
_CALLS = {"urlopen", "HTTPConnection", "HTTPSConnection"}
_IF_IT_ONLY_READS = "If it only reads, add read_only=True."


def why_body_is_blocked(branch: str, definition: Definition, *earlier: Operation | None) -> str | None:
    """`earlier` results show what the body has been seen to do."""
    if definition.plain:
        return plain(branch)
    known = [each for each in earlier if each]
    if definition.returns_nothing or any(each.artifact.is_effect for each in known):
        return _said(branch, "it returns nothing, and so works elsewhere", "")
    if definition.read_only:
        return None
    if definition.takes_resource:
        return _said(branch, "it takes a resource", _IF_IT_ONLY_READS)
    reach = definition.reaches[0]
    reads = [
        *(Read(*place) for place in reach.reads),
        *(one for each in known for one in each.recipe.reads or ()),
    ]
    signs_of_it = [
        *(str(each).removesuffix(",") for each in reads if each.kind in _OUTWARD),
        *sorted(reach.packages & _CLIENTS | reach.mentions & (_CALLS | signs.WRITING_METHODS)),
    ]
    if signs_of_it:
        return _said(branch, f"it reaches {listed(list(dict.fromkeys(signs_of_it)), 3)}", _IF_IT_ONLY_READS)
    return None


def reads_outside(definition: Definition, recipes: Sequence[Recipe]) -> bool:
    """Whether the body, or its `Fetch`, may read a database or a server."""
    reach = definition.reaches[0]
    kinds = {kind for kind, _ in reach.reads} | {one.kind for each in recipes for one in each.reads or ()}
    return bool(
        definition.takes_resource
        or definition.fetch
        or kinds & _UNSEEN
        or reach.packages & _CLIENTS
        or reach.mentions & _CALLS
    )


def why_fetch_is_blocked(branch: str, definition: Definition) -> str | None:
    """Every step calls a `Fetch`, which may take messages from a queue or move a cursor."""
    if definition.fetch and definition.fetch.resources and not definition.read_only:
        return _said(branch, "its Fetch takes a resource", _IF_IT_ONLY_READS)
    return None


def plain(branch: str) -> str:
    cause = "it is plain, or on another IO manager, so nobody watches its body"
    return _said(branch, cause, "To try it, make it a @kfm.asset on ours.")


def _said(branch: str, cause: str, advice: str) -> str:
    return f"It could write outside the branch {branch}, so it does not run there: {cause}. {advice}".rstrip()
