"""Every call that touches the watched files, so that a hung mount cannot hang the tailer.

A call into a dead NFS or Lustre mount cannot be interrupted. So the tailer's work runs in a thread that
`supervise` abandons when one call takes too long, and that folder is refused until the call returns.
"""

import contextlib
import errno
import functools
import os
import resource
import stat
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
# Device and inode. Ranks can open with the same banner, so content does not tell open files apart.
FileKey = tuple[int, int]
# By name, inode, and whether it is a folder.
Entries = dict[tuple[str, int, bool], os.stat_result]

MAX_OPEN_FILES = 512
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


class _Abandoned(BaseException):
    """Unwinds a thread whose call came back after another thread took over its work."""


def key_of(status: os.stat_result) -> FileKey:
    return status.st_dev, status.st_ino


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class Disk:
    def __init__(self, roots: Sequence[str], hung_after_s: float) -> None:
        self._roots, self._hung_after_s = roots, hung_after_s
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_open = MAX_OPEN_FILES if soft_limit < 0 else max(4, min(MAX_OPEN_FILES, soft_limit // 4))
        # Least recently read first.
        self._descriptors: dict[FileKey, int] = {}
        self._hung: list[str] = []
        # The call in progress: its path, then the folder given up on because of it, if any.
        self._running: list[str] | None = None
        self._lock = threading.Lock()

    def supervise(self, work: Callable[[], None]) -> bool:
        """Runs `work`. False if it got only as far as a call that hangs."""
        failures: list[BaseException] = []

        def run() -> None:
            try:
                work()
            except BaseException as error:
                failures.append(error)

        thread = threading.Thread(target=run, name="files", daemon=True)
        thread.start()
        watched, since_s = None, 0.0
        while True:
            thread.join(self._hung_after_s / 10)
            if not thread.is_alive():
                break
            with self._lock:
                if self._running is not watched:
                    watched, since_s = self._running, time.monotonic()
                elif watched and time.monotonic() - since_s >= self._hung_after_s:
                    watched.append(self._mount_or_root(watched[0]))
                    self._hung = [*self._hung, watched[1]]
                    self._running, thread.name = None, f"hung at {watched[1]}"
                    return False
        if failures:
            raise failures[0]
        return True

    def call(self, path: str, function: Callable[..., T], *arguments: Any) -> T:
        """Makes a call that touches `path`. It may never return, so the caller's state must be consistent."""
        for folder in self._hung:
            if is_within(path, folder):
                raise OSError(errno.ETIMEDOUT, f"the file system at {folder} does not answer")
        running = self._running = [path]
        try:
            return function(*arguments)
        finally:
            with self._lock:
                if len(running) > 1:
                    self._hung = [folder for folder in self._hung if folder != running[1]]
                    raise _Abandoned
                self._running = None

    def status(self, path: str, key: FileKey) -> os.stat_result:
        """The status of the file that was found at `path`, even if it was moved while open."""
        if key in self._descriptors:
            return self.call(path, os.fstat, self._descriptors[key])
        return _expect(self.call(path, os.stat, path), key)

    def read(self, path: str, key: FileKey, offset: int, size_bytes: int) -> bytes:
        return self.call(path, os.pread, self.hold(path, key), size_bytes, offset)

    def hold(self, path: str, key: FileKey) -> int:
        """Opens the file, which keeps it readable if it is deleted."""
        if key in self._descriptors:
            descriptor = self._descriptors.pop(key)
        else:
            if len(self._descriptors) >= self._max_open:
                self.release(next(iter(self._descriptors)))
            descriptor = self.call(path, _open, path, key)
        self._descriptors[key] = descriptor
        return descriptor

    def entries(self, path: str, key: FileKey, known: Entries) -> Entries:
        """Lists a folder. Only the entries that are not `known` are looked up, each in a call of its own."""
        descriptor = self.call(path, _open, path, key)
        look_up = functools.partial(os.stat, dir_fd=descriptor, follow_symlinks=False)
        entries = {}
        try:
            for entry in self.call(path, _names, descriptor):
                status = known.get(entry)
                with contextlib.suppress(FileNotFoundError):
                    same = status and status.st_dev == key[0] and stat.S_ISREG(status.st_mode)
                    entries[entry] = (
                        status if status and same else self.call(f"{path}/{entry[0]}", look_up, entry[0])
                    )
        finally:
            os.close(descriptor)
        return entries

    def is_open(self, key: FileKey) -> bool:
        return key in self._descriptors

    def release(self, key: FileKey) -> None:
        if key in self._descriptors:
            os.close(self._descriptors.pop(key))

    def close(self) -> None:
        for key in list(self._descriptors):
            self.release(key)

    def _mount_or_root(self, path: str) -> str:
        try:
            mounts = [line.split()[1] for line in os.fsdecode(Path("/proc/mounts").read_bytes()).splitlines()]
        except OSError:
            mounts = []
        holders = [folder for folder in (*mounts, *self._roots) if folder != "/" and is_within(path, folder)]
        return max(holders, key=len, default=path)


def _expect(status: os.stat_result, key: FileKey) -> os.stat_result:
    if key_of(status) != key or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise FileNotFoundError(errno.ENOENT, "it was replaced")
    return status


def _open(path: str, key: FileKey) -> int:
    # Checked before and after: a link, FIFO or device put in the file's place is neither opened nor read.
    _expect(os.stat(path), key)  # noqa: PTH116  # A Path would double the cost.
    descriptor = os.open(path, _FLAGS)
    try:
        _expect(os.fstat(descriptor), key)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _names(descriptor: int) -> list[tuple[str, int, bool]]:
    with os.scandir(descriptor) as listing:
        return sorted((entry.name, entry.inode(), entry.is_dir(follow_symlinks=False)) for entry in listing)
