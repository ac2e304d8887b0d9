"""A dataset as it is declared today, and the slots that it depends on."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kfm_dagster.gates.area_digests import Area
from kfm_dagster.gates.function import function_behind
from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.governance.policy import Governance
from kfm_dagster.governance.verifier import areas_digest
from kfm_dagster.model.cadence import Cadence
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.gate import Gate
from kfm_dagster.model.keys import config_digests, sha256
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.reads import Read
from kfm_dagster.model.records import (
    About,
    Input,
    MaskSettings,
    Publication,
    Recipe,
    Revision,
    Slot,
)
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.rules import Rules
from kfm_dagster.model.shared_lists import once_for_each_list
from kfm_dagster.model.state import SlotState
from kfm_dagster.sources.named import AnySource
from kfm_dagster.sources.source import Source
from kfm_dagster.versioning import code_parts, home_of
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.reads.reach import Reach, Unwrap, reach

DEFAULT_VERSION = "v1.0.0"
_SETTINGS = TIME_WINDOWS, CHECK_SPECS, OUTPUT, COLUMNS = (
    "kfm/time_windows",
    "kfm/check_specs",
    "kfm/output",
    "kfm/columns",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Probe:
    """A function whose answer counts as a read. `step` and `resources` name the arguments that it takes."""

    function: Callable[..., Any]
    step: str | None = None
    resources: Sequence[str] = ()

    def call(self, resources: Mapping[str, Any], step: object) -> Any:
        return self.function(**resources, **({self.step: step} if self.step else {}))


@dataclass(frozen=True, slots=True, kw_only=True)
class Resource:
    """Something that the orchestrator hands a body. `open` gives it, for a probe."""

    code: Any
    reach: Reach
    # Those that are not at their defaults. None if it cannot be configured without a run.
    settings: Mapping[str, Any] | None
    open: Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Feed:
    """Which config fields and reads bring an incremental body a batch, as its source and inputs do."""

    by_field: Callable[[str], bool] = lambda _: False
    by_read: Callable[[Read], bool] = lambda _: False


@dataclass(frozen=True, kw_only=True)
class Definition:
    """A dataset as it is declared today. Make one for each step, since it caches what it works out.

    `volatile` is None to decide by the source and the upstreams. A `plain` dataset's body is run by the
    orchestrator itself, before the engine hears of it.
    """

    dataset: str
    pipeline: str = "default"
    dataset_version: str = DEFAULT_VERSION
    description: str = ""
    find_code_version: Callable[[], str] = str
    states_version: bool = False
    function: Callable[..., Any] | None = None
    unwrap: Unwrap = lambda _: None
    find_resources: Callable[[], Mapping[str, Resource]] = dict
    takes_resource: bool = False
    # Gives a setting that the orchestrator keeps, such as "variable limit". Only a step can ask.
    look_up: Callable[[str], object] | None = None
    # What `depends_on` lists.
    paths: Sequence[str] = ()
    probes: Mapping[str, Probe] = field(default_factory=dict)
    ignore_reads: Sequence[str] = ()
    read_only: bool = False
    # Whether our sensor may ask for its runs.
    auto: bool = True
    # The paths in its value that a replay does not compare.
    ignore_fields: Sequence[str] = ()
    returns_nothing: bool = False
    # The parts of the declaration that the body can look at.
    shown: Mapping[str, Any] = field(default_factory=dict)
    find_declared_upstream: Callable[[], Protection] = Protection
    # The governed datasets that it is built from, upstream first.
    find_ancestors: Callable[[], Sequence["Definition"]] = tuple
    # The datasets upstream that fill a table elsewhere, through `copy_to` or `on_publish`.
    find_fillers: Callable[[], Sequence[str]] = tuple
    # The datasets that are built from it by way of an asset that is stored elsewhere.
    find_beyond: Callable[[], Sequence[str]] = tuple
    # Whether an incremental body takes it as an input, directly or by way of other bodies.
    find_feeds: Callable[[], bool] = bool
    # A digest of its source and of what its inputs are made from, which renames leave alone.
    find_made_from: Callable[[], str] = str
    # All the datasets that its project declares, and what each is made from.
    find_project: Callable[[], Mapping[str, str]] = dict
    # Whether those are surely all, and not only what a script has asked to run.
    knows_project: bool = False
    # The datasets of its pipeline, with what a schedule expects of each.
    find_pipeline: Callable[[], Mapping[str, Cadence]] = dict
    # What else in the declaration changes the body's work, under the names in `_SETTINGS`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Where one body makes several outputs: this one's name, all their definitions in the order in which
    # they are built on each other, and the datasets among them that this one is built on.
    output: str = ""
    find_outputs: Callable[[], Sequence["Definition"]] = tuple
    built_on: Sequence[str] = ()
    # The resource that is handed each head, and all that says where it puts it. None if only a run can tell.
    copy_to: str | None = None
    find_target: Callable[[], Mapping[str, Any] | None] = dict
    fetch: Probe | None = None
    feed: Feed = Feed()
    source: AnySource | None = None
    gates: Sequence[Gate] = ()
    # The orchestrator's own checks that `gates=` lists. It makes gates of them, and finds their reaches.
    asset_checks: Sequence[Any] = ()
    find_gate_reaches: Callable[[], Mapping[str, Reach]] = dict
    governance: Governance | None = None
    volatile: bool | None = None
    plain: bool = False
    locks: Sequence[str] = ()
    on_publish: Callable[[Any, Any], object] | None = None
    retry: Retry | None = None

    @cached_property
    def code_version(self) -> str:
        return self.find_code_version()

    @cached_property
    def members(self) -> Mapping[str, Cadence]:
        return self.find_pipeline()

    @cached_property
    def target(self) -> Mapping[str, Any] | None:
        return self.find_target()

    @cached_property
    def feeds(self) -> bool:
        return self.find_feeds()

    @property
    def is_incremental(self) -> bool:
        """Whether its code looks at `step.previous`. Only a run shows whether it loads its own head."""
        return "previous" in self.reaches[0].mentions

    @cached_property
    def made_from(self) -> str:
        return self.find_made_from()

    @cached_property
    def code_parts(self) -> Mapping[str, str]:
        if self.function is None or not self.reaches[0].digest:
            return {}
        home, hidden = (
            home_of(self.function),
            [*self.reaches[0].hidden, *(each.code for each in self.resources.values())],
        )
        parts = code_parts(self.function)
        for name, code in (part for each in hidden for part in code_parts([each], home).items()):
            parts[name] = parts.get(name, "") + code
        parts.pop("the function", None)
        return parts

    @cached_property
    def resources(self) -> Mapping[str, Resource]:
        return self.find_resources()

    @cached_property
    def reaches(self) -> Sequence[Reach]:
        """The body's, and then its resources'."""
        own = reach(self.function, self.unwrap) if self.function else Reach(OwnCode({}))
        return [own, *(each.reach for each in self.resources.values())]

    @property
    def stable_code(self) -> str:
        return "" if self.states_version else self.reaches[0].digest

    @cached_property
    def gate_reaches(self) -> Mapping[str, Reach]:
        functions = {gate.name: function_behind(gate) for gate in self.gates}
        found = {name: reach(each, self.unwrap) for name, each in functions.items() if each}
        return {**found, **self.find_gate_reaches()}

    @cached_property
    def declared_upstream(self) -> Protection:
        """What is declared for the datasets that this one is built from, even if they have not run since."""
        return self.find_declared_upstream()

    @cached_property
    def all_gates(self) -> tuple[Gate, ...]:
        return (
            *self.gates,
            *(self.governance.gates(self.dataset, self.description) if self.governance else ()),
        )

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {gate.name: gate.fingerprint() for gate in self.all_gates}

    @cached_property
    def areas(self) -> str | None:
        """Changes whenever the protected areas do."""
        if not self.governance or self.governance.protected_areas is None:
            return None
        return areas_digest(self.mask_settings, self._area or self.governance.protected_areas)

    def has_checked(self, version: Publication) -> bool:
        """Whether a public version was checked against today's protected areas."""
        if version.mask == self.mask_settings:
            return self._area is not None and version.areas == self.areas
        return self._area is not None and version.areas == areas_digest(version.mask, self._area)

    @cached_property
    def _area(self) -> Area | None:
        """If the protected areas cannot be read, the `locations` gate says why."""
        with suppress(KfmError):
            if self.governance and self.governance.protected_areas is not None:
                (area := Area(self.governance.protected_areas)).digest()
                return area
        return None

    @property
    def outlines(self) -> list[Any]:
        """The protected areas as GeoJSON."""
        return self._area.outlines if self._area else []

    @property
    def areas_are_unreadable(self) -> bool:
        return bool(self.governance and self.governance.protected_areas is not None and not self._area)

    @cached_property
    def rules(self) -> Rules:
        approvers = tuple(self.governance.approvers) if self.governance else ()
        return Rules(
            label=self.protection.label,
            sovereignty=self.protection.sovereignty,
            mask=self.mask_settings,
            areas=(self._area.digest(),) if self._area else (),
            approvers=approvers,
            approvals=self.governance.approvals if self.governance and approvers else 0,
        )

    @cached_property
    def beyond(self) -> Sequence[str]:
        return self.find_beyond()

    def is_volatile(self, upstreams: Sequence["Upstream"]) -> bool:
        if self.plain or self.volatile is not None:
            return self.plain or bool(self.volatile)
        given = self.source or self.fetch or upstreams or self.paths
        return not self.probes and (_any_unversioned(upstreams) or not given)

    def recipe(
        self,
        slot: Slot,
        state: SlotState,
        config: Mapping[str, str],
        source: Revision | None,
        inputs: Sequence[Input],
    ) -> Recipe:
        """`config` has a digest for each field. Settings among them, from an earlier recipe, give way."""
        given = {name: each for name, each in config.items() if name not in _SETTINGS}
        if source and isinstance(self.source, Source):
            source = self.source.keyed(source, self.dataset_version)
        return Recipe(
            slot=slot,
            dataset_version=self.dataset_version,
            code_version=self.code_version,
            config={**given, **config_digests(self.settings)},
            source=source,
            mask=self.mask_settings,
            invalidations=state.invalidations,
            inputs=inputs if isinstance(inputs, tuple) else tuple(inputs),
        )

    @property
    def protection(self) -> Protection:
        return self.governance.protection if self.governance else Protection()

    @property
    def mask(self) -> H3Mask | None:
        return self.governance.mask if self.governance else None

    @property
    def mask_settings(self) -> MaskSettings | None:
        return self.mask.settings if self.mask else None

    @property
    def about(self) -> About:
        return (
            self.governance.about(self.description)
            if self.governance
            else About(description=self.description)
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Upstream:
    """A slot that a body depends on, as the orchestrator sees it.

    One that is not `in_ledger` counts by `version`, which is None if it has none. `protection` is what is
    declared for it or passed on through it, from the datasets `behind` it. It is `outdated` if it was built
    before an erasure there. `read` is set if the body has read it already. Nothing is built on it until it
    has a version, if it is `required`, nor until its head is `copied_to` that resource.
    """

    argument: str
    slot: Slot
    in_ledger: bool = True
    version: str | None = None
    protection: Protection = field(default_factory=Protection)
    behind: tuple[Slot, ...] = ()
    outdated: bool = False
    read: Input | None = None
    required: bool = False
    copied_to: str | None = None


def made_from(dataset: str, source: AnySource | None, inputs: Sequence[str]) -> str:
    """`inputs` are the same digests of its inputs. With no source and no inputs, it has only its name."""
    parts = [*([source.describe()] if source else []), *sorted(inputs)]
    return sha256("\n".join(parts or [dataset]))


def _has_unversioned(upstreams: Sequence[Upstream]) -> bool:
    return any(not each.in_ledger and each.version is None for each in upstreams)


_any_unversioned = once_for_each_list(_has_unversioned, any)
