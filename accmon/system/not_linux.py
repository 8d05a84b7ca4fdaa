"""The answers of macOS and Windows to what only Linux has. The linux files say what each means."""

from collections.abc import Collection
from functools import cache

from accmon.system.common import Unsupported


@cache
def sees_host_pids() -> bool:
    return True


@cache
def in_container() -> bool:
    return False


@cache
def on_wsl() -> bool:
    return False


def shares_namespace(pid: int, kind: str) -> bool:
    return True


def innermost_pid(pid: int) -> int | None:
    return pid


def process_of_thread(thread: int) -> int | None:
    return None


def cgroups_of(pid: int | None, limit: int) -> str | None:
    return None


def environment_holds(pid: int, texts: Collection[bytes]) -> bool:
    return False


def open_files(pid: int) -> dict[str, str] | None:
    return None


def holder_of_lock(path: str) -> int | None:
    return None


def shm_usage(pid: int | None = None) -> tuple[int, int]:
    raise Unsupported("file system for shared memory")


def kernel_log() -> str:
    raise Unsupported("log of Xids that accmon reads")


def kernel_parameters() -> list[str]:
    raise Unsupported("kernel command line")


def is_virtual_machine() -> bool:
    raise Unsupported("list of the CPU's flags that accmon reads")


def has_infiniband() -> bool:
    raise Unsupported("list of InfiniBand cards that accmon reads")


def locked_memory_limit() -> int | None:
    raise Unsupported("limit on locked memory that accmon reads")


def page_cache_without_cpus() -> int:
    raise Unsupported("page cache in a GPU's memory")


def group_and_session(pid: int) -> tuple[int, int]:
    raise Unsupported("process groups that accmon reads")


def mapped_files(pid: int) -> list[str]:
    raise Unsupported("list of a process's libraries that accmon reads")


def root_of(pid: int) -> str:
    return ""
