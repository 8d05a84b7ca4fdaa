import time

import pytest
from hypothesis import settings

from tests.machine import IS_WINDOWS, Machine

collect_ignore = [] if IS_WINDOWS else ["windows"]

# Seeded, so that a run that passes today passes tomorrow.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
