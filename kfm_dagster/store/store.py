"""Artifacts: written once under their checksums, and verified whenever they are read."""

import hmac
import json
import re
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from blake3 import blake3

from kfm_dagster.model.codec import Codec
from kfm_dagster.model.errors import ArtifactDamaged, NotStorable, UsageError
from kfm_dagster.model.records import Artifact, Profile
from kfm_dagster.store.blobs import Backend, Blob, Blobs, Temporary, media_type
from kfm_dagster.store.codecs import FORMATS, Out, choose, codec_named, directory, file, tagged
from kfm_dagster.store.codecs.own import PREFIX, OwnCodecs
from kfm_dagster.store.copies import erase_copies, safe_name, sweep
from kfm_dagster.store.decoding import Decoder
from kfm_dagster.store.local import READ, LocalBlobs, make_folder, open_to_all, sync, temporary_in
from kfm_dagster.store.locations import halves, place_at
from kfm_dagster.store.spool import Spool, chunks_of, damaged, verified
from kfm_dagster.store.staged import Staged, sha256_of

# `intact` hashes an artifact up to this size, and trusts the seal of a larger one.
ALWAYS_HASHED = 1 << 20

DIGEST_KEY = "reads.key"
_SUFFIX = re.compile(r"(\.[A-Za-z0-9]{1,12}(?=\.(gz|bz2|xz|zst)\Z))?\.[A-Za-z0-9]{1,12}\Z")


class Store:
    def __init__(
        self,
        store_url: str,
        public_url: str | None,
        *,
        scratch: Path,
        s3_client: Callable[[], Any],
        allow_pickle: bool = False,
        codecs: Sequence[Codec] = (),
    ) -> None:
        self.private, self.public = halves(store_url, public_url, s3_client)
        self.has_own_public_place = bool(public_url)
        self._s3_client = s3_client
        self._scratch = scratch.absolute()
        self._allow_pickle = allow_pickle
        self.codecs = OwnCodecs(codecs)
        self._decoder = Decoder(self._scratch, self.codecs)
        self._digest_key = b""
        # On the store's own disk, keeping a staged file takes a link instead of a second copy.
        self._staging = (
            self.private
            if isinstance(self.private, LocalBlobs)
            else LocalBlobs(self._scratch / "staging", private=True)
        )

    def has_copy_at(self, url: str, key: str) -> bool:
        """Whether the private half at `url` has this key too, and is not this one by another path."""
        other, own = place_at(url, self._s3_client), self.private
        if not other.exists(key):
            return False
        return not (
            isinstance(other, LocalBlobs) and isinstance(own, LocalBlobs) and other.root.samefile(own.root)
        )

    def stage(self, value: Any, known: Collection[str] = ()) -> Staged:
        """Encode and hash a value. Raises NotStorable if it would not come back equal.

        If an earlier release stored this value in another form, under a `known` checksum, it keeps that.
        """
        if own := self.codecs.accepting(value):
            return self._stage(own.stored_name, own.file_name, partial(own.write, value))
        codec = choose(value)
        if known and (former := self._as_formerly(value, codec)):
            if former.artifact.checksum in known:
                return former
            former.close()
        name = safe_name(value.absolute().name) if isinstance(value, Path) else ""
        try:
            return self._stage(codec, name, partial(codec_named(codec).write, value))
        except NotStorable:
            if not self._allow_pickle or isinstance(value, Path) or FORMATS[codec].kind == "lazy":
                raise
        return self._stage("pickle", "", partial(codec_named("pickle").write, value))

    def _as_formerly(self, value: Any, codec: str) -> Staged | None:
        """Arrays of any size were once tagged JSON, and records and xarray were pickles."""
        if codec in ("numpy", "bundle", "xarray") or (codec == "tagged" and self._allow_pickle):
            with suppress(NotStorable):
                return self._stage("tagged", "", lambda out: out.writelines([tagged.dumps(value).encode()]))
            with suppress(NotStorable):
                if self._allow_pickle:
                    return self._stage("pickle", "", partial(codec_named("pickle").write, value))
        return None

    def stage_stream(self, chunks: Iterable[bytes], name: str) -> Staged:
        return self._stage("file", safe_name(name), lambda out: out.writelines(chunks))

    def keep(self, staged: Staged) -> None:
        """Make the bytes durable, unless an intact copy is there already."""
        artifact, key = staged.artifact, _key(staged.artifact.checksum)
        present = self.exists(artifact)
        if present and self.intact(artifact):
            return
        if isinstance(staged.data, Path) and staged.kept:
            # A local artifact and the file that it was staged in are one, so they share any damage.
            deque(staged.chunks(), maxlen=0)
        self.private.put_sealed(key, staged.data, overwrite=present)
        staged.kept = True
        if present:
            self.private.delete(_suspect(artifact.checksum))

    def exists(self, artifact: Artifact) -> bool:
        return self.private.exists(_key(artifact.checksum))

    def has_size(self, artifact: Artifact) -> bool:
        """Whether the artifact is there, at its size. This reads no byte, and writes nothing."""
        try:
            return self.private.inspect(_key(artifact.checksum))[0] == artifact.size
        except FileNotFoundError:
            return False

    def intact(self, artifact: Artifact, *, deep: bool = False) -> bool:
        """Whether the bytes are there and right. Only `deep` is sure to read them all."""
        key, suspect = _key(artifact.checksum), _suspect(artifact.checksum)
        large = artifact.size > ALWAYS_HASHED
        try:
            if large and not deep:
                size, sealed = self.private.inspect(key)
                if size != artifact.size:
                    return False
                if sealed and not self.private.exists(suspect):
                    return True
            deque(self.chunks(artifact), maxlen=0)
        except (FileNotFoundError, ArtifactDamaged):
            return False
        if large:
            self.private.reseal(key)
            if self.private.exists(suspect):
                self.private.delete(suspect)
        return True

    def load(self, artifact: Artifact, annotation: Any = Any) -> Any:
        """The verified value, in the form that the annotation asks for if it is a table.

        A file or directory comes as a local copy that is the caller's alone.
        """
        if artifact.codec == "pickle" and not self._allow_pickle:
            raise UsageError(
                f"Artifact {artifact.checksum} is a pickle, and loading one can run any code. "
                "Set allow_pickle=True if you trust all who can write to the ledger and the store."
            )
        return self._decoder.decode(artifact, partial(self.chunks, artifact), annotation)

    def unpack(self, artifact: Artifact, destination: Path) -> None:
        """Write a file's verified bytes to a new file of the caller's, which need not outlast a crash."""
        file.unpack(self.chunks(artifact), destination)

    def pieces(self, artifact: Artifact) -> Iterable[Any]:
        """The value, or if it is a lazy table, one batch of it after another."""
        if artifact.codec in FORMATS and FORMATS[artifact.codec].kind == "lazy":
            from kfm_dagster.store.codecs import batches

            return batches.read(self.load(artifact, Path))
        return [self.load(artifact)]

    def read(self, key: str) -> bytes:
        """A small file of the private half that never changes: a config, an area or the key for digests."""
        return self.private.read(key)

    def keyed_digest(self, value: object, *, create: bool) -> str:
        """A digest that nobody can test guesses against without the key, which lies in the private store."""
        if not self._digest_key:
            try:
                self._digest_key = self.read(DIGEST_KEY)
            except FileNotFoundError:
                if create:
                    self.private.put(DIGEST_KEY, secrets.token_bytes(32))
                    self._digest_key = self.read(DIGEST_KEY)
        return hmac.digest(self._digest_key, json.dumps(value).encode(), "sha256")[:16].hex()

    def key(self, checksum: str) -> str:
        return _key(checksum)

    def uri(self, artifact: Artifact) -> str:
        return self.private.url(_key(artifact.checksum))

    def sha256(self, artifact: Artifact) -> str:
        return sha256_of(self.chunks(artifact))

    def suffix(self, artifact: Artifact) -> str:
        if artifact.codec == "file" or artifact.codec.startswith(PREFIX):
            return own.group() if (own := _SUFFIX.search(artifact.name)) else ""
        return FORMATS[artifact.codec].suffix

    def media_type(self, artifact: Artifact) -> str:
        return media_type("name" + self.suffix(artifact))

    def export(
        self, artifact: Artifact, destination: Path, *, public: bool = False, for_other_tools: bool = False
    ) -> None:
        """Write the verified bytes to `destination`, whole or not at all. A directory is unpacked.

        Only what is `public` can be read by other users.
        """
        unpacked = artifact.codec == "directory"
        if destination.is_dir() and (not unpacked or any(destination.iterdir())):
            raise UsageError(f"{destination} is a folder that is in the way. Choose a new name.")
        if unpacked and destination.is_file():
            raise UsageError(f"{destination} is a file, and this artifact is a directory. Choose a new name.")
        make_folder(destination.parent, grant=READ if public else 0)
        closed = temporary_in(destination.parent)
        closed.mkdir(0o700)
        temporary = closed / "copy"
        try:
            (directory if unpacked else file).unpack(self.chunks(artifact), temporary)
            if for_other_tools and artifact.codec in ("pandas", "geopandas"):
                from kfm_dagster.store.forms import spell_out_index

                spell_out_index(temporary)
            for each in (*temporary.rglob("*"), temporary):
                if public:
                    open_to_all(each)
                else:
                    each.chmod(each.stat().st_mode & 0o700)
                sync(each)
            temporary.replace(destination)
            sync(destination.parent)
        finally:
            shutil.rmtree(closed, ignore_errors=True)

    def copy_to(self, artifact: Artifact, blobs: Blobs, key: str, *, overwrite: bool = False) -> bool:
        """Put the bytes under `key`, once they are verified. False if the key was taken."""
        if not overwrite and blobs.exists(key):
            return False
        with self.stage_stream(self.chunks(artifact), "") as copy:
            return blobs.put(key, copy.data, overwrite=overwrite)

    def erase(self, checksum: str) -> None:
        """Remove the artifact, and its local copies on this machine."""
        self.private.delete(_key(checksum))
        self.private.delete(_suspect(checksum))
        erase_copies(self._scratch, checksum)

    def sweep_copies(self) -> None:
        sweep(self._scratch)

    def was_removed(self, checksum: str) -> bool:
        """Whether gc has ever removed these bytes."""
        return self.private.exists(removed_key(checksum))

    def erase_staged(self, checksums: Collection[str]) -> None:
        """Remove the local temporary files that hold these bytes, as a killed writer leaves them."""
        local = [each for each in self._backends() if isinstance(each, LocalBlobs)]
        for temporary in [each for backend in local for each in backend.temporaries()]:
            with suppress(FileNotFoundError):
                digits = blake3().update_mmap(unquote(urlsplit(temporary.url).path)).hexdigest()
                if f"blake3:{digits}" in checksums:
                    self.discard(temporary)

    def artifacts(self) -> Iterator[tuple[str, Blob]]:
        for blob in self.private.list("artifacts/"):
            if found := re.fullmatch(r"artifacts/([0-9a-f]{2})/(\1[0-9a-f]{62})", blob.key):
                yield f"blake3:{found[2]}", blob

    def temporaries(self, older_than: datetime) -> Iterator[Temporary]:
        """What unfinished writes left before that time."""
        for backend in self._backends():
            yield from (each for each in backend.temporaries() if each.modified < older_than)

    def discard(self, temporary: Temporary) -> None:
        for backend in self._backends():
            if temporary.url.startswith(backend.url("").removesuffix("/") + "/"):
                backend.discard(temporary)

    def _backends(self) -> Iterable[Backend]:
        return dict.fromkeys([self.private, self.public, self._staging])

    def _stage(self, codec: str, name: str, write: Callable[[Out], Profile | None]) -> Staged:
        spool = Spool(self._staging.temporary, self._scratch)
        try:
            with self._staging.writing():
                profile = write(spool)
                checksum, data = spool.finish()
            return Staged(Artifact(checksum, spool.tell(), codec, name), profile, data, self._decoder)
        except BaseException:
            spool.abandon()
            raise

    def chunks(self, artifact: Artifact, *, whole: bool = False) -> Iterator[bytes]:
        """The artifact's bytes. It raises before the end if they are damaged."""
        key = _key(artifact.checksum)
        try:
            chunks = [self.private.read(key)] if whole else chunks_of(self.private.open(key))
            yield from verified(chunks, artifact)
        except FileNotFoundError:
            if self.was_removed(artifact.checksum):
                raise ArtifactDamaged(
                    f"Artifact {artifact.checksum} was removed by kfm gc --keep-versions. "
                    "A run with the same inputs builds it again, or take it from a backup."
                ) from None
            raise damaged(artifact, "is missing from the store") from None
        except ArtifactDamaged:
            if artifact.size > ALWAYS_HASHED:
                # The seal may still hold, so warn later runs. A reader without the right to write cannot.
                with suppress(Exception):
                    self.private.put(_suspect(artifact.checksum), b"")
            raise


def removed_key(checksum: str) -> str:
    return f"removed/{_digits(checksum)}"


def _digits(checksum: str) -> str:
    if not re.fullmatch(r"blake3:[0-9a-f]{64}", checksum):
        raise UsageError(f"{checksum!r} is not a checksum. One is 'blake3:' and 64 hexadecimal digits.")
    return checksum.removeprefix("blake3:")


def _key(checksum: str) -> str:
    digits = _digits(checksum)
    return f"artifacts/{digits[:2]}/{digits}"


def _suspect(checksum: str) -> str:
    return f"suspect/{_digits(checksum)}"
