"""Replacing a file so that a kill, a full disk or a power cut leaves either the old one or the new one."""

import contextlib
import glob
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_ABANDONED_AFTER = 600  # seconds without a write
_SUFFIX = ".nnlib-tmp"


def remove_leftovers(folder: Path, names: str, idle: float = 0) -> None:
    """Delete what killed saves of the files that match the glob `names` left behind."""
    for leftover in folder.glob(f".{names}.*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime >= idle:
                leftover.unlink()


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot do this, and by now the new file is in place.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def start_flush(file: BinaryIO) -> None:
    """Have the disk work while we go on writing, and free the cache of what it has finished."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):  # it is only advice
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` once it is whole and on the disk."""
    target = Path(path).resolve()  # write through a symbolic link, and keep the link
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save to {os.fspath(path)!r}, which is not a file. Give a file's name.")
    stem = target.name[:48]  # the longest name that a file may have leaves no room for a suffix
    temporary = target.with_name(f".{stem}.{os.urandom(6).hex()}{_SUFFIX}")
    created = [folder for folder in target.parents if not folder.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(target.parent, glob.escape(stem), _ABANDONED_AFTER)
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or the file system has no modes
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        why = f"{error.strerror or error}. Nothing was saved, and any earlier file is unchanged"
        raise OSError(error.errno, why, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    for entry in (target, *created):
        _sync_folder(entry.parent)
