"""The kit's side of `probe_main`."""

from tests.hardware.commands import Command, CommandError, Record, describe, python_module


def start(question: str, gpu_uuid: str) -> Command:
    words = python_module("tests.hardware.nvidia.probe_main", question, gpu_uuid)
    return Command("the NVML probe", words)


def ask(question: str, gpu_uuid: str) -> list[Record]:
    with start(question, gpu_uuid) as command:
        reply = command.wait()
        if reply.status != 0:
            raise CommandError(f"the NVML probe failed: {describe(reply)}")
        return command.records()
