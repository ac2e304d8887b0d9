"""The asset checks that an asset lists in `gates=`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import dagster as dg

from kfm_dagster.model.errors import UsageError
from kfm_dagster.plugin.internals import function_of


@dataclass(frozen=True, slots=True)
class AssetCheck:
    """One check, with the definition whose function makes it and perhaps others."""

    spec: dg.AssetCheckSpec
    definition: dg.AssetsDefinition


def is_check(gate: Any) -> bool:
    return isinstance(gate, dg.AssetsDefinition)


def checks_among(gates: Iterable[Any], key: dg.AssetKey) -> Iterator[AssetCheck]:
    """Those that are about the asset. One that is about a single other asset is turned on this one."""
    for each in filter(is_check, gates):
        targets = {spec.asset_key for spec in each.check_specs}
        if each.keys or function_of(each) is None:
            raise UsageError(
                f"The gates of {key.to_user_string()} list {each.node_def.name}, which is not a function "
                "with @dg.asset_check or @dg.multi_asset_check. An asset goes in deps=."
            )
        if len(targets) > 1 and key not in targets:
            raise UsageError(
                f"The gates of {key.to_user_string()} list {each.node_def.name}, which checks only other "
                "assets. Give it a spec for this one."
            )
        yield from (
            AssetCheck(spec, each) for spec in each.check_specs if spec.asset_key == key or len(targets) == 1
        )
