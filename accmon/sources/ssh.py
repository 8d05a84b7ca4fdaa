"""Other hosts, each through one long-lived run of the user's own ssh client."""

import resource
import time
from contextlib import suppress

from accmon.model.settings import Settings
from accmon.model.snapshot import Snapshot
from accmon.sources.base import Source, Update
from accmon.sources.remote import Remote

# sshd turns away more than ten logins at a time, and the hosts may share one jump host.
_CONNECTIONS_PER_ROUND = 8
_ROUND_SECONDS = 0.25


class SshSource(Source):
    def __init__(self, hosts: list[str], settings: Settings, remote_command: str | None) -> None:
        super().__init__(hosts)
        self._remotes = [Remote(host, settings, remote_command) for host in hosts]
        self._round_at = 0.0
        _allow_descriptors(2 * len(hosts) + 64)

    def receive(self, timeout: float) -> Update:
        snapshots = self._tend() if time.monotonic() >= self._round_at else []
        owners = {each: remote for remote in self._remotes for each in remote.descriptors}
        wait = 0 if snapshots else min(timeout, self._round_at - time.monotonic())
        for descriptor in self._wakeup.wait(wait, *owners):
            snapshots += owners[descriptor].receive(descriptor)
        return Update(snapshots)

    def _tend(self) -> list[Snapshot]:
        self._round_at = time.monotonic() + _ROUND_SECONDS
        statuses, connections = [], 0
        for remote in self._remotes:
            was_connecting = remote.is_connecting
            if status := remote.tend(may_connect=connections < _CONNECTIONS_PER_ROUND):
                statuses.append(status)
            connections += remote.is_connecting and not was_connecting
        return statuses

    def pause(self) -> None:
        for remote in self._remotes:
            remote.hang_up()
        for remote in self._remotes:
            remote.reap()


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
