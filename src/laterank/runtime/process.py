"""Process-wide settings for the `laterank` command. Apply them before numpy or pyarrow is imported."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys

# glibc's names for the options of mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_PR_SET_PDEATHSIG = 1


class _NoPandas:
    """pyarrow imports pandas at its first call if it can, which costs 0.4 s and 50 MB for nothing."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("laterank runs without pandas", name=name)


def tune_process(command: str) -> None:
    if sys.getfilesystemencoding() == "ascii":
        # Python's UTF-8 mode covers arguments, variables, file names and output, but only from its start.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if command in ("run", "stream", "sink"):
        _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path's undecodable bytes are printed as they came, so that a suggested command still works.
        is_utf8 = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")
    sys.meta_path.insert(0, _NoPandas)
    # Our matrices are too small to gain from OpenBLAS's threads, which burn CPU while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collect garbage less often: few of our objects form cycles, and many live long.
    gc.set_threshold(20_000, 20, 20)
    # Nor at the exit, which frees all memory anyway.
    atexit.register(gc.freeze)


def die_with_parent(parent_pid: int) -> None:
    """Has Linux kill this forked child when its parent dies. Blocked in a read, it would never notice."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # The parent may have died before the request.
    if os.getppid() != parent_pid:
        os._exit(0)


def _keep_freed_memory() -> None:
    """Has malloc reuse freed buffers. Fetching new pages for each batch costs a tenth of the CPU."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # The embedded engine has its own malloc. By default that keeps a pool for each core, and empties it in
    # the seconds between two large inserts.
    os.environ.setdefault("JE_MALLOC_CONF", "percpu_arena:disabled,narenas:1,dirty_decay_ms:60000")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 96 << 20)
        mallopt(_M_ARENA_MAX, 1)
