"""Calling one of our assets as a function, as a unit test does. No ledger or gate takes part."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dagster as dg

from kfm_dagster.plugin import internals
from kfm_dagster.plugin.signature import Signature


def call(
    assets: dg.AssetsDefinition,
    function: Callable[..., Any],
    stock: Callable[[Callable[..., Any]], dg.AssetsDefinition],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Dagster makes the call, on the asset that its own decorator, `stock`, makes of the function."""
    signature, names = Signature(function), list(inspect.signature(function).parameters)
    context, rest, named = None, list(args), dict(kwargs)
    if rest and internals.is_built_context(rest[0]) and names[:1] != [signature.context]:
        context = rest.pop(0)
    own = (signature.context, signature.step)
    taken = {name: value for name, value in zip(names, rest, strict=False) if name in own}
    rest = [value for at, value in enumerate(rest) if at >= len(names) or names[at] not in own]
    taken |= {name: named.pop(name) for name in own if name and name in named}
    context = taken.get(signature.context or "", context)
    if context is not None and not internals.is_built_context(context):
        # A mock, or the context of a step whose body calls this asset.
        return function(*args, **kwargs)

    def body(context: Any, **values: Any) -> Any:
        return function(**values, **taken | ({signature.context: context} if signature.context else {}))

    built = stock(signature.stand_in(body))
    if assets.resource_defs:
        built = built.with_resources(assets.resource_defs)
    if signature.context and signature.context not in taken and context is None:
        raise dg.DagsterInvalidInvocationError(
            f"{function.__name__} takes a context. Give it one from dg.build_asset_context()."
        )
    return built(context, *rest, **named)
