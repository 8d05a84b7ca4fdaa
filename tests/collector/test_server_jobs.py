"""Which jobs are inference servers, and their names, with real process trees."""

import json
import os

import pytest

from tests.collector.test_jobs import ID, POD, in_cgroup, jobs_of, script, spawning, workers_of
from tests.machine import can_unshare
from tests.standins.nvml import GIB

HASH, OTHER_HASH = "9453ba55889d" + "a" * 52, "77aa01c3e5b2" + "b" * 52
DOCKER = f"0::/system.slice/docker-{ID}.scope"


def described(machine, *pids):
    return sorted((job["name"], job["server"]) for job in jobs_of(machine, *pids))


def vllm(machine, *arguments):
    """Its pid, and its engine's."""
    server = machine.spawn(script(machine, "vllm", spawning("VLLM::EngineCore")), *arguments)
    return server.pid, *workers_of(server, 1, "601")


def with_children(machine, name, arguments, *commands):
    """A server that starts a child for each model. Its pid, and theirs."""
    code = "import sys\nif sys.argv[-1] != 'child':\n"
    for program, *words in commands:
        path = str(machine.root / program)
        code += f"    os.posix_spawn({path!r}, {[path, *words, 'child']!r}, {{}})\n"
    parent = machine.spawn(script(machine, name, code), *arguments)
    return parent.pid, *sorted(workers_of(parent, len(commands), "child"))


def manifest(machine, name, hash, time):
    layers = {"layers": [{"digest": f"sha256:{hash}"}]}
    os.utime(machine.write(f"store/manifests/{name}", json.dumps(layers)), (time, time))


def ollama(machine, runner=("ollama", "runner")):
    manifest(machine, "registry.ollama.ai/library/gemma3/4b", HASH, 100)
    manifest(machine, "registry.ollama.ai/library/a-copy/latest", HASH, 200)
    blobs = (f"{machine.root}/store/blobs/sha256-{each}" for each in (HASH, OTHER_HASH))
    return with_children(machine, "ollama", ["serve"], *((*runner, "--model", b) for b in blobs))


@pytest.mark.parametrize("runner", [("ollama", "runner"), ("llama-server",)])
def test_each_of_ollamas_models_is_a_job_named_by_its_manifest(machine, runner):
    script(machine, "llama-server", "")
    _, *runners = ollama(machine, runner)
    expected = [("ollama 77aa01c3e5b2", "ollama"), ("ollama gemma3:4b", "ollama")]
    assert described(machine, *runners) == expected


def test_each_child_of_a_router_is_a_job(machine):
    children = (("llama-server", "--alias", name, "--model", "x.gguf") for name in "ab")
    pids = with_children(machine, "llama-server", ["--models-dir", "/m"], *children)
    names = ["llama-server", "llama-server a", "llama-server b"]
    assert described(machine, *pids) == [(name, "llama-server") for name in names]


def test_a_container_without_a_readable_name_takes_its_servers(machine):
    named = "5" * 64
    machine.write(f"/var/lib/docker/containers/{named}/config.v2.json", '{"Name": "/chat"}')
    pod = f"0::/kubepods/burstable/pod{POD}/{'6' * 64}"
    llama = machine.spawn(script(machine, "llama-server", ""), env={"LLAMA_ARG_MODEL": "/m/a.gguf"})
    pids = [
        [in_cgroup(machine, DOCKER, pid) for pid in vllm(machine, "serve", "org/big")][1],
        in_cgroup(machine, f"0::/docker/{named}", vllm(machine, "serve", "org/big")[1]),
        in_cgroup(machine, pod, llama.pid),
        in_cgroup(machine, f"0::/docker/{'7' * 64}"),
    ]
    assert described(machine, *pids) == [
        ("7" * 12, None),
        ("chat", "vllm"),
        ("llama-server a", "llama-server"),
        ("vllm big", "vllm"),
    ]


def test_a_containers_name_follows_the_models_that_are_loaded(machine, driver):
    _, first, second = (in_cgroup(machine, DOCKER, pid) for pid in ollama(machine))
    driver.run(0, (first, GIB, 10), (second, GIB, 10))
    stream = machine.stream()
    stream.until(lambda each: each["jobs"][0]["name"] == "ollama 77aa01c3e5b2, gemma3:4b")
    driver.run(0, (first, GIB, 10))
    stream.until(lambda each: each["jobs"][0]["name"] == "ollama gemma3:4b")


def test_a_job_is_a_server_only_while_all_its_work_is_a_servers(machine):
    slurm = "5:devices:/slurm/uid_0/job_{}".format
    trainer = machine.spawn(script(machine, "grpo.py", spawning("VLLM::EngineCore")))
    pids = [
        in_cgroup(machine, slurm(1), vllm(machine, "serve", "a")[1]),
        in_cgroup(machine, slurm(2), vllm(machine, "serve", "a")[1]),
        in_cgroup(machine, slurm(2)),
        *workers_of(trainer, 1, "601"),
        vllm(machine, "bench", "throughput")[1],
    ]
    expected = [("1", "vllm"), ("2", None), ("grpo.py", None), ("vllm", None)]
    assert described(machine, *pids) == expected


@pytest.mark.skipif(not can_unshare("-m"), reason="needs a mount namespace")
def test_ollamas_manifests_are_found_among_its_containers_own_files(machine):
    manifest(machine, "registry.ollama.ai/library/gemma3/4b", HASH, 100)
    inside = machine.root / "inside"
    inside.mkdir()
    runner = f"{script(machine, 'ollama', '')} runner --model {inside}/blobs/sha256-{HASH} child"
    mounting = f"mount --bind {machine.root}/store {inside} && {runner}; :"
    (pid,) = workers_of(machine.spawn("unshare", "-m", "sh", "-c", mounting), 1, "child")
    assert described(machine, in_cgroup(machine, DOCKER, pid)) == [("ollama gemma3:4b", "ollama")]
