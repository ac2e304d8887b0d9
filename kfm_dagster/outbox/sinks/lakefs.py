"""Heads as commits in lakeFS."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import SinkNotReady, UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.names import slot_path
from kfm_dagster.model.records import Publication, Slot
from kfm_dagster.outbox.sinks.heads import NOT_PUBLIC, stem
from kfm_dagster.outbox.sinks.promoting import PromotingSink
from kfm_dagster.outbox.sinks.secret import Secret, reveal
from kfm_dagster.store.local import LocalBlobs
from kfm_dagster.store.store import Store

# Beside the data, and committed with it. Table readers pass over a name that starts with an underscore.
_MARK = "_checksum"
_TIMEOUT = {"_request_timeout": (5, 120)}


class LakeFSSink(PromotingSink):
    """Promotes each head to `branch`, under `kfm/<dataset>/<partition>/`, by a branch, commit and merge.

    Only public heads go, unless `allow` names others: "unlabelled", "sensitive", "restricted", "sovereign".
    A head waits while `kfm gate` would block it, and with `require_telemetry` while none can be exported.
    """

    def __init__(
        self,
        endpoint: Secret,
        repository: str,
        *,
        access_key_id: Secret,
        secret_access_key: Secret,
        branch: str = "main",
        allow: Collection[str] = (),
        require_telemetry: bool = False,
        name: str = "lakefs",
    ) -> None:
        self.allow = (allow,) if isinstance(allow, str) else tuple(allow)
        if unknown := set(self.allow) - set(NOT_PUBLIC):
            raise UsageError(f"allow has {min(unknown)!r}, which is unknown. Use: {', '.join(NOT_PUBLIC)}.")
        self._endpoint, self._keys = endpoint, (access_key_id, secret_access_key)
        self.repository, self.branch, self.name = repository, branch, name
        self.require_telemetry = require_telemetry

    def hold(self, slot: Slot, head: Publication | None, store: Store) -> None:
        with self._promotion(slot) as promotion:
            promotion.make(head, store)

    def held(self, slot: Slot) -> str | None:
        with self._promotion(slot) as promotion:
            return promotion.on_main()

    @contextmanager
    def _promotion(self, slot: Slot) -> Iterator["_Promotion"]:
        sdk = require("lakefs_sdk", "lakefs")
        configuration = sdk.Configuration(
            host=reveal(self._endpoint, "The lakeFS endpoint").rstrip("/").removesuffix("/api/v1")
            + "/api/v1",
            username=reveal(self._keys[0], "The lakeFS access key id"),
            password=reveal(self._keys[1], "The lakeFS secret access key"),
        )
        # The dispatcher retries. This also keeps urllib3 from following redirects.
        configuration.retries = False
        with sdk.ApiClient(configuration) as client:
            yield _Promotion(sdk, client, self.repository, self.branch, slot)


class _Promotion:
    """Each stage is decided by what lakeFS holds, so one that was cut short is taken up again."""

    def __init__(self, sdk: Any, client: Any, repository: str, main: str, slot: Slot) -> None:
        self.sdk, self.repository, self.main, self.slot = sdk, repository, main, slot
        self.branches, self.objects = sdk.BranchesApi(client), sdk.ObjectsApi(client)
        self.commits, self.refs = sdk.CommitsApi(client), sdk.RefsApi(client)
        self.folder = f"kfm/{slot_path(slot)}/"
        self.branch = "kfm-" + sha256(f"{main}/{self.folder}")[-32:]

    def make(self, head: Publication | None, store: Store) -> None:
        artifact = head.artifact if head else None
        name = stem(self.slot) + store.suffix(artifact) if artifact else ""
        mark = f"{artifact.checksum}  {name}\n".encode() if artifact else None
        metadata = {"dataset_id": self.slot.dataset, "partition": self.slot.partition}
        if head and artifact:
            metadata |= {"idempotency_key": head.key or "", "checksum": artifact.checksum}
        about = {"message": f"{'Publish' if artifact else 'Withdraw'} {self.slot}", "metadata": metadata}

        if self._mark(self.main) != mark:
            if not self._committed(mark):
                self._new_branch()
                failpoints.reached("lakefs.branched")
                with tempfile.TemporaryDirectory() as folder:
                    if artifact and mark:
                        store.copy_to(artifact, LocalBlobs(Path(folder)), name)
                        Path(folder, _MARK).write_bytes(mark)
                    self._replace(sorted(Path(folder).iterdir()))
                failpoints.reached("lakefs.uploaded")
                self._call(self.commits.commit, self.branch, self.sdk.CommitCreation(**about))
                failpoints.reached("lakefs.committed")
            self._merge(about)
            failpoints.reached("lakefs.merged")
        self._drop_branch()

    def on_main(self) -> str | None:
        mark = self._mark(self.main)
        return None if mark is None else mark.partition(b" ")[0].decode(errors="replace")

    def _merge(self, about: dict[str, Any]) -> None:
        merge = self.sdk.Merge(**about, strategy="source-wins", squash_merge=True)
        try:
            self._call(self.refs.merge_into_branch, self.branch, self.main, merge)
        except self.sdk.exceptions.BadRequestException:
            # lakeFS answers 400 for many causes, and tells them apart only in words.
            if self._call(self.branches.diff_branch, self.main, amount=1).results:
                raise SinkNotReady(
                    f"The branch {self.main} of {self.repository} has uncommitted changes, so lakeFS merges "
                    "nothing into it. Commit or reset them, and delivery goes on."
                ) from None
            raise

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        return function(self.repository, *arguments, **options, **_TIMEOUT)

    def _paths(self, ref: str) -> list[str]:
        found = self._call(self.objects.list_objects, ref, prefix=self.folder, amount=1000)
        return [each.path for each in found.results]

    def _mark(self, ref: str) -> bytes | None:
        # Listed first, since a missing repository would look like a missing object.
        if self.folder + _MARK not in self._paths(ref):
            return None
        return bytes(self._call(self.objects.get_object, ref, self.folder + _MARK))

    def _committed(self, mark: bytes | None) -> bool:
        try:
            commit = self._call(self.branches.get_branch, self.branch).commit_id
        except self.sdk.exceptions.NotFoundException:
            return False
        return self._mark(commit) == mark

    def _new_branch(self) -> None:
        self._drop_branch()
        self._call(self.branches.create_branch, self.sdk.BranchCreation(name=self.branch, source=self.main))

    def _drop_branch(self) -> None:
        with suppress(self.sdk.exceptions.NotFoundException):
            self._call(self.branches.delete_branch, self.branch)

    def _replace(self, files: list[Path]) -> None:
        wanted = {self.folder + file.name: file for file in files}
        for path in set(self._paths(self.branch)) - set(wanted):
            self._call(self.objects.delete_object, self.branch, path)
        for path, file in wanted.items():
            self._call(self.objects.upload_object, self.branch, path, content=str(file))
