import os
import signal
import time

import pytest
from hypothesis import settings

from tests.machine import IS_WINDOWS, Machine

collect_ignore = [] if IS_WINDOWS else ["windows"]

# Seeded, so that a run that passes today passes tomorrow.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def default_signals_for_children():
    """Under `nohup` or `&` the suite starts with these signals ignored, and so would its children.

    With a handler that does nothing, the suite still ignores them and children get the default.
    """
    for number in () if IS_WINDOWS else (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True, scope="session")
def own_folders(tmp_path_factory):
    """For converted recordings and remembered runs, where a test has no `machine`."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    machine.close()


@pytest.fixture
def driver(machine):
    return machine.gpus()


@pytest.fixture
def utc(monkeypatch):
    if IS_WINDOWS:
        # It cannot change its zone, and `make test-windows` starts it in UTC.
        yield
        return
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()
