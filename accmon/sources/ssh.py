"""Other hosts, each through one long-lived run of the user's own ssh client."""

import time

from accmon import system
from accmon.model.settings import Settings
from accmon.model.snapshot import Snapshot
from accmon.sources.base import Source, Update
from accmon.sources.remote import Remote
from accmon.sources.ssh_command import MOST_LOGINS_AT_ONCE

_ROUND_SECONDS = 0.25
# A poll of 256 hosts costs 0.11 ms. Letting input gather makes it 20 polls a second, not 256.
_GATHER_SECONDS = 0.05


class SshSource(Source):
    def __init__(self, hosts: list[str], settings: Settings, remote_command: str | None) -> None:
        super().__init__(hosts)
        self._remotes = [Remote(host, settings, remote_command) for host in hosts]
        self._round_at = 0.0
        self._poll_at = 0.0
        system.allow_descriptors(2 * len(hosts) + 64)

    def receive(self, timeout: float) -> Update:
        if (early := min(timeout, self._poll_at - time.monotonic())) > 0:
            time.sleep(early)
        snapshots: list[Snapshot] = []
        owners = {each: remote for remote in self._remotes for each in remote.descriptors}
        wait = min(timeout, self._round_at - time.monotonic())
        for descriptor in self._wakeup.wait(wait, *owners):
            snapshots += owners[descriptor].receive(descriptor)
        # After the reading, so that a host is not called silent because we were stopped ourselves.
        if time.monotonic() >= self._round_at:
            snapshots += self._tend()
        if snapshots:
            self._poll_at = time.monotonic() + _GATHER_SECONDS
        return Update(snapshots)

    def _tend(self) -> list[Snapshot]:
        """Connect a few hosts, and return a status for each that has no readings."""
        self._round_at = time.monotonic() + _ROUND_SECONDS
        # Key exchanges take CPU, and too many at once slow each other and the hosts that are up.
        # A login that only waits does not count, so that dead hosts hold up no other.
        logins = sum(remote.login_has_used_cpu() for remote in self._remotes)
        statuses = []
        for remote in self._remotes:
            was_connecting = remote.is_connecting
            if status := remote.tend(may_connect=logins < MOST_LOGINS_AT_ONCE):
                statuses.append(status)
            if remote.is_connecting and not was_connecting:
                logins += 1
        return statuses

    def pause(self) -> None:
        for remote in self._remotes:
            remote.hang_up()
        for remote in self._remotes:
            remote.reap()
