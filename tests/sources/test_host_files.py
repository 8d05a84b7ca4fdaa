"""Host files as schedulers, launchers, Ansible and people write them."""

from contextlib import suppress
from itertools import count, islice

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from accmon.errors import UsageError
from accmon.sources import host_lists, ssh_command

INVENTORY = """\
; The lab
desk ansible_connection=local
spare   # not yet in a group

[gpu]
node[01:05:2] note="two words # and more"
rack-[a:b]
big ansible_host=10.0.0.7 ansible_user='root'
boxed:2222

[windows]  # these have no sshd
render

[again]
big
six ansible_host=fd00::6 ansible_port=2200

[cluster:children]
gpu

[gpu:vars]
ansible_user = ml
[cluster:vars]
ansible_user=parent
ntp_server=time.example.org
[windows:vars]
ansible_connection=winrm
"""
IN_INVENTORY = (
    "spare ml@node01 ml@node03 ml@node05 ml@rack-a ml@rack-b root@10.0.0.7 ml@boxed:2222 "
    "[fd00::6]:2200"
)
FILES = {
    "plain": ("# the lab\n\n  a b\nml@c\t# flaky\na\ngpu[1-2], d", "a b ml@c gpu1 gpu2 d"),
    "mpich": ("a:4\nb:4 ifhn=b-ib\nc:2 binding=user:0,1 user=ml\nfe80::1:4", "a b ml@c fe80::1:4"),
    "open mpi": ("a slots=8 max_slots = 8\nb username=ml\nc slots=2,d slots=2", "a ml@b c d"),
    "rank file": ("rank 0=a slot=1:0-2\nrank 1=b slot=0:0,1", "a b"),
    "deepspeed": ("worker-1 slots=4\nworker-2 slots=4", "worker-1 worker-2"),
    "grid engine": (
        "a 4 all.q@a UNDEFINED\nb.lab 4 gpu@b.lab <NULL>\nb.lab 2 long@b 0,0:0,1\n"
        "c 1 all.q@c <nullptr>\nd 2 short UNDEFINED\ne 2 all.q@e",
        "a b.lab c d e",
    ),
    "pbs": ("a.lab\na.lab\nb.lab\nb.lab", "a.lab b.lab"),
    "torque nodes": ("a np=16 gpus=2 bigmem fast\nb np=8", "a b"),
    "lsf": ("a 4 ml@b 4\n8*c", "a ml@b c"),
    "slurm": ("NODELIST\ngpu[08-09],big*2", "gpu08 gpu09 big"),
    "uniq -c": ("      4 a\n     12 b", "a b"),
    "a title": ("GPU servers\n===\ngpu01\n\nOur old machines (2019):\ndesk", "gpu01 desk"),
    "a header": ("Host\ngpu01\nserver\nidle", "gpu01 server idle"),
    "a spreadsheet": (
        'Lab report,\n,\n"host","gpus",notes\n"gpu01",8,"idle, for now"\ngpu[2,3],4,\n,,',
        "gpu01 gpu2 gpu3",
    ),
    "a later column": ('name,notes,host\nada,"a, b",gpu01\n,,gpu02', "gpu01 gpu02"),
    "lsf of two kinds": ("n1 4 a100 4\nn2 4 m2 4\nc01,b01", "n1 a100 n2 m2 c01 b01"),
    "semicolons": ("Node;GPUs\ngpu01;8\ndesk;1,5", "gpu01 desk"),
    "markdown": ("| host | model |\n|---|---|\n| gpu01 | A100 |", "gpu01"),
    "sinfo -N": ("NODELIST NODES PARTITION STATE\ngpu01 1 main* idle", "gpu01"),
    "numbering": ("1. gpu01\n2) gpu02 slots=8\nc. desk\n10.0.0.4", "gpu01 gpu02 desk 10.0.0.4"),
    "words on one line": ("ada grace linus", "ada grace linus"),
    "words with commas or counts": (
        "ada, grace\nml@desk, spare\nzeus 4 hera 4",
        "ada grace ml@desk spare zeus hera",
    ),
    "several on each line": (
        "gpu01 gpu02\ngpu03 gpu04\na100 h100",
        "gpu01 gpu02 gpu03 gpu04 a100 h100",
    ),
    "a capital with a setting": ("Zeus slots=4\nhera slots=4", "Zeus hera"),
    "capitals throughout": ("Zeus\nHERA", "Zeus HERA"),
    "ansible with a title": ("GPU servers\n[servers]\nn1\n[all:children]\nservers", "n1"),
    "ansible": (INVENTORY, IN_INVENTORY),
    "ansible without groups": ("n[8:10]\nweb ansible_ssh_host=10.0.0.8", "n8 n9 n10 10.0.0.8"),
    "groups in a circle": (
        "[a:children]\nb\n[b:children]\na\n[a]\nn\n[b:vars]\nansible_user=u",
        "u@n",
    ),
}


def gather(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
    return host_lists.gather([], [tmp_path / "hosts"])


@pytest.mark.parametrize(("content", "hosts"), FILES.values(), ids=FILES)
def test_each_format_gives_its_hosts_however_it_was_saved(tmp_path, content, hosts):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
        for saved in (content, content.replace("\n", " \r\n\r\n"), content.replace(" ", "\t")):
            assert gather(tmp_path, saved.encode(encoding)) == hosts.split()


@pytest.mark.parametrize(
    ("host", "destination", "port"),
    [
        ("ml@a:2222", "ml@a", ["Port=2222"]),
        ("[::1]:2200", "::1", ["Port=2200"]),
        ("::1", "::1", []),
    ],
)
def test_an_inventorys_port_is_given_to_ssh(host, destination, port):
    command = ssh_command.build(host, [], None)
    assert (command[-2], [each for each in command if "Port=" in each]) == (destination, port)


REFUSED = {
    "a\nn[1-999999999]": "line 2: more than 256 hosts",
    "n[4-1]": "not a range",
    "a:2222": "ssh/config",
    "a port=2222": "ssh/config",
    "# none": "names no host",
    "a\n4": "line 2: '4' is a number",
    "a 1 gpu idle": "'gpu' may be no host",
    "a slots=4 bigmem cores=2": "'bigmem' may be no host",
    "gpu01 idle": "line 1: 'idle' may be no host",
    "desk, DOWN": "'DOWN' may be no host",
    "gpu01\ngpu02 flaky": "line 2: 'flaky' may be no host",
    "smith lab\ngpu01": "line 1: 'smith' may be no host",
    "gpu01,8xA100": "'8xA100' may be no host",
    "gpu01,alice\ngpu02,bob": "line 2: 'bob' may be no host",
    "10.0.0.1 gpu01\n10.0.0.2 gpu02": "line 2: 'gpu02' may be no host",
    "gpu01\nRack 3\ngpu02": "line 2: 'Rack' may be a title",
    "server\ngpu01": "line 1: 'server' may be a title",
    "lab\n===\ngpu01": "line 2: '===' is not a host name",
    "2026-01-05\ngpu01": "line 1: '2026-01-05' is a number",
    "1.gpu01": "is a number",
    "gpus;host\n8;gpu01": "line 1: 'gpus;host' is not",
    "NODES NODELIST\n1 gpu01": "line 1: this looks like a table",
    "host,port\ngpu01,2222": "line 1: 'host' may be no host",
    "host,gpus\ngpu01,8\nTotal,8": "line 3: 'Total' may be a title",
    'host,notes\ngpu01,"two\nlines"': "line 2: this is no whole row",
    "name,notes,host\nada,broken fan": "line 2: this is no whole row",
    "gpu01 alice 2": "'alice' may be no host",
    "Host gpu\n  User ml": "ssh config",
    "all:\n  hosts:\n    n[1:4]:": "line 1: this looks like YAML",
    "---\n- a": "YAML",
    '["a", "b"]': "JSON",
    "Host a\n  HostName 10.0.0.1": "ssh config",
    "NodeName=gpu[1-4] CPUs=8": "slurm.conf",
    "PARTITION AVAIL NODELIST\ngpu up n1": "a table",
    "[gpu]\na b": "line 2: an Ansible inventory would have KEY=VALUE here, not 'b'",
    "[gpu:members]\na": "no section",
    "[gpu]\nn[4:1]": "not a range",
    "[gpu]\nn[1:300]": "more than 256 hosts",
    "[gpu]\n\na ansible_host='{{ address }}'": "line 3: .* is not a host name",
    "[gpu]\na ansible_host=-oProxyCommand": "is not a host name",
    "[gpu]\na ansible_host=b,c": "not one host",
    "[gpu]\na ansible_port=ssh": "not a port",
}


@pytest.mark.parametrize(("content", "words"), REFUSED.items())
def test_a_bad_host_file_names_the_line_and_the_cause(tmp_path, content, words):
    with pytest.raises(UsageError, match=words):
        gather(tmp_path, content)


@pytest.mark.parametrize("unit", ["n[001-250],", "n[001-250] ", "n[001-250]\n", "n[001:250]\n"])
def test_a_megabyte_of_repeats_is_expanded_once(tmp_path, unit):
    hosts = gather(tmp_path, unit * ((1 << 20) // len(unit)))
    assert hosts == [f"n{each:03}" for each in range(1, 251)]


@pytest.mark.parametrize(
    ("form", "times", "words"),
    [
        ("n[001-250] slots={}\n", 500, "more than 100,000 times"),
        ("a #{}\n", 50_000, "over 40,000 different lines"),
        ("{:0100}", 11_000, "over 1 MiB"),
    ],
)
def test_past_each_limit_a_file_is_refused(tmp_path, form, times, words):
    with pytest.raises(UsageError, match=words):
        gather(tmp_path, "".join(map(form.format, islice(count(), times))))


PIECES = [*"a1 \n\n:,=#;[]@*-'\"$`", "[g]", "[g:vars]", "[g:children]", "[1:2]", "[a:b]", "[1-2]"]
PIECES += [" user=", " ansible_host=", " ansible_user=", " ansible_port=", "rank 0="]
PIECES += ["host,gpus\n", "node state\n", "1. ", "|"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_no_file_gives_an_option_or_shell_code(tmp_path, content):
    with suppress(UsageError):
        for host in gather(tmp_path, content):
            dialled = ssh_command.build(host, [], None)[-2]
            assert not dialled.startswith("-") and not dialled.rpartition("@")[2].startswith("-")
            assert set(dialled) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-@:+")
