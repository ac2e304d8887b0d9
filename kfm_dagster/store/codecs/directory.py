"""A directory, as a tar archive of names, contents and the executable bit: no times, owners or links."""

import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.blobs import checked
from kfm_dagster.store.codecs import Out
from kfm_dagster.store.codecs.file import refuse_if_changed
from kfm_dagster.store.spool import chunks_of


def write(value: Path, out: Out) -> None:
    # Listed first, so that the archive cannot take in the file that it is being written to.
    for path in list(_walk(value)):
        status = path.lstat()
        member = tarfile.TarInfo(path.relative_to(value).as_posix())
        if stat.S_ISDIR(status.st_mode):
            member.type, member.mode = tarfile.DIRTYPE, 0o755
        elif stat.S_ISREG(status.st_mode):
            member.size, member.mode = status.st_size, 0o755 if status.st_mode & stat.S_IXUSR else 0o644
        else:
            raise NotStorable(
                "The directory holds a symbolic link or a special file, which would not come back the same. "
                "Put a copy of what it stands for in its place."
            )
        out.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        if member.isfile():
            out.writelines(chunks_of(path.open("rb")))
            out.write(bytes(-member.size % tarfile.BLOCKSIZE))
            refuse_if_changed(path, status)
    out.write(bytes(2 * tarfile.BLOCKSIZE))


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=os.fsencode):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)


def unpack(chunks: Iterable[bytes], destination: Path) -> None:
    # The whole archive is verified before any name in it is used.
    with tempfile.TemporaryFile(dir=destination.parent) as whole:
        whole.writelines(chunks)
        whole.seek(0)
        destination.mkdir()
        with tarfile.open(fileobj=whole, mode="r:", encoding="utf-8") as archive:
            for member in archive:
                path = destination / checked(member.name)
                if member.isfile() and (content := archive.extractfile(member)):
                    path.touch(0o777 if member.mode & stat.S_IXUSR else 0o666)
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file)
                else:
                    path.mkdir()
