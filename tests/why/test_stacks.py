"""What sampled stacks show, in-process. Paths and names are as py-spy gives them for PyTorch."""

import json
import os
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.accounts.limit.readings import Diagnosis, MainStack
from accmon.model.snapshot import Job
from accmon.output.lines import as_text, width
from accmon.why.answer import Answer, Gathered, as_json
from accmon.why.layout import as_lines
from accmon.why.places import locations_of
from accmon.why.processes import ProcessInfo
from accmon.why.sampler import parse
from accmon.why.stacks import Frame, ProcessStacks, Thread, shares_of

PYTHON = "/opt/conda/lib/python3.11"
TORCH = f"{PYTHON}/site-packages/torch"
NEXT = Frame("_BaseDataLoaderIter.__next__", f"{TORCH}/utils/data/dataloader.py", 725)
ALL_REDUCE = (
    Frame("_exception_logger.<locals>.wrapper", f"{TORCH}/distributed/c10d_logger.py", 83),
    Frame("all_reduce", f"{TORCH}/distributed/distributed_c10d.py", 3007),
)
WORKER = (
    Frame("BaseProcess._bootstrap", f"{PYTHON}/multiprocessing/process.py", 314),
    Frame("_worker_loop", f"{TORCH}/utils/data/_utils/worker.py", 374),
)
WAIT = Frame("Condition.wait", f"{PYTHON}/threading.py", 327)


def own(file, line, function="main"):
    return Frame(function, f"/home/ml/project/{file}", line)


def process(pid, *counted):
    """Each of `counted` is a count, and then frames."""
    return ProcessStacks(pid, [Thread(True, Counter({each[1:]: each[0] for each in counted}))])


def answer_of(ranks, workers=(), **info):
    info = {"folder": "/home/ml/project"} | info
    by_pid = {each.pid: each for each in ranks}
    of_each = {pid: ProcessInfo(**{"rank": rank} | info) for rank, pid in enumerate(by_pid)}
    gathered = Gathered(locations=locations_of(by_pid, workers, of_each))
    return Answer(Job("a", "process", "a"), "a", Diagnosis("unknown", "b"), gathered)


def where(*arguments, **info):
    return [text[9:] for text, _ in as_lines(answer_of(*arguments, **info), None)[1:]]


@pytest.mark.parametrize(
    "library",
    [
        f"{TORCH}/nn/modules/module.py",
        "/usr/lib/python3/dist-packages/numpy/core/numeric.py",
        "/usr/lib64/python3.13t/json/decoder.py",
        "C:\\Python311\\Lib\\json\\decoder.py",
        "/opt/pytorch/pytorch/torch/nn/modules/module.py",
        "<frozen importlib._bootstrap>",
        "<eval_with_key>.3",
        "/tmp/torchinductor_ml/ab/cabc.py",
    ],
)
def test_the_users_line_is_the_innermost_outside_any_library(library):
    stack = own("train.py", 9), Frame("f", library, 1), own("net.py", 5), Frame("f", library, 2)
    assert list(process(1, (1, *stack)).lines) == [own("net.py", 5)]


@pytest.mark.parametrize(
    "file", ["/home/ml/torch/train.py", "/tmp/ipykernel_7/42.py", "<ipython-input-3-ab>", "a.py"]
)
def test_these_are_the_users(file):
    frame = Frame("f", file, 3)
    assert list(process(1, (1, own("train.py", 9), frame)).lines) == [frame]


def test_an_installed_program_has_its_own_lines_shown():
    stub = Frame("<module>", "/opt/conda/bin/trainer", 8)
    step = Frame("step", f"{PYTHON}/site-packages/trainer/loop.py", 70)
    assert where([process(1, (1, stub, step, NEXT))]) == ["100%  trainer/loop.py:70  step"]


def test_each_sample_counts_for_the_outermost_call_that_is_known():
    line = own("train.py", 9)
    stacks = process(
        7,
        (40, line, NEXT, own("data.py", 17)),
        (5, line, NEXT, *ALL_REDUCE),
        (20, line, *ALL_REDUCE),
        (15, line, Frame("synchronize", f"{TORCH}/cuda/__init__.py", 1)),
        (10, line, Frame("save", f"{TORCH}/serialization.py", 1)),
        (4, line, Frame("load", f"{TORCH}/serialization.py", 1)),
        (6, line, own("util.py", 2, "synchronize")),
    )
    assert stacks.main_stack(3) == MainStack(7, 3, 45, 20, 15, 10, 6)


def test_a_library_that_is_no_gpu_framework_is_the_users_own_work():
    """Larger batches or torch.compile would not speed up a tokenizer."""
    line, call = own("train.py", 9), Frame("_call_impl", f"{TORCH}/nn/modules/module.py", 1)
    library = Frame("f", f"{PYTHON}/site-packages/transformers/a.py", 1)
    stacks = process(7, (70, call, line, library), (30, line, call, library))
    assert stacks.main_stack(None).own_code_percent == 70


def test_a_line_with_a_comprehension_is_one_place():
    line = own("train.py", 7)
    stacks = process(1, (60, line, own("train.py", 7, "<listcomp>")), (40, line))
    assert where([stacks]) == ["100%  train.py:7  main"]


def test_an_idle_worker_is_not_at_the_line_that_forked_it():
    loop, item = own("train.py", 41), own("data.py", 17, "__getitem__")
    main = process(1, (78, loop, NEXT), (22, own("train.py", 44)))
    workers = [process(pid, (91, loop, *WORKER, item), (9, loop, *WORKER, WAIT)) for pid in (2, 3)]
    assert [each.is_worker for each in (main, *workers)] == [False, True, True]
    assert where([main], workers) == [
        "78%  train.py:41  main",
        "22%  train.py:44  main",
        "in the workers, 91%  data.py:17  __getitem__",
    ]
    assert json.loads(as_json([answer_of([main], workers)]))["jobs"][0]["places"][0] == {
        "file": "/home/ml/project/data.py",
        "line": 17,
        "function": "__getitem__",
        "percent": 91,
        "pids": [2, 3],
    }
    assert shares_of([process(2, (1, loop, *WORKER, WAIT))]) == []


def ranks(count, odd, waiting):
    evaluating = (40, own("eval.py", 12)), (30, own("eval.py", 13)), (30, own("net.py", 3))
    return [process(100 + n, *(evaluating if n in odd else [waiting])) for n in range(count)]


@pytest.mark.parametrize(
    ("count", "odd", "under", "sentence"),
    [
        (8, [3], ALL_REDUCE, "7 ranks wait in all_reduce at train.py:88; rank 3 is at eval.py:12"),
        (2, [0], ALL_REDUCE, "rank 1 waits in all_reduce at train.py:88; rank 0 is at eval.py:12"),
        # As with NCCL, where they wait in the next `item()`.
        (8, [3, 4], (), "6 ranks are at train.py:88; ranks 3-4 are at eval.py:12"),
        (8, [], ALL_REDUCE, "100%  train.py:88  main"),
    ],
)
def test_the_odd_rank_is_named(count, odd, under, sentence):
    assert where(ranks(count, odd, (100, own("train.py", 88), *under)))[0] == sentence


def test_processes_without_a_rank_go_by_their_pids():
    found = where(ranks(3, [2], (100, own("train.py", 88))), rank=None)
    assert found[0] == "2 processes are at train.py:88; pid 102 is at eval.py:12"


def test_ranks_that_differ_by_chance_have_no_odd_one():
    forward, backward = own("train.py", 43), own("train.py", 44)
    group = [process(n, (each, forward), (100 - each, backward)) for n, each in enumerate((60, 38))]
    assert where(group) == ["51%  train.py:44  main", "49%  train.py:43  main"]


def test_another_thread_is_shown_only_where_the_main_one_waits_for_it():
    other = Thread(False, Counter({(own("serve.py", 7, "work"),): 10}))
    for under, count in ((WAIT,), 2), ((), 1), ((NEXT, WAIT), 1):
        main = Thread(
            True, Counter([(own("serve.py", 30), *under)] * 7 + [(own("serve.py", 30),)] * 3)
        )
        found = where([ProcessStacks(1, [other, main])])
        assert (
            found
            == ["100%  serve.py:30  main", "in another thread, 100%  serve.py:7  work"][:count]
        )


def test_a_line_of_source_is_outside_text_and_only_shown_while_it_is_true(tmp_path):
    script = tmp_path / "a\x1b[2J.py"
    script.write_bytes(
        b"token = f(x)\x0c\n    for x in get('\x1b]0;\xff', token='hf_" + b"aB3" * 12 + b"'):\n"
    )
    os.mkfifo(tmp_path / "pipe.py")

    def line(name=script.name, started=time.time() + 9, number=2):  # noqa: B008
        stacks = process(1, (1, Frame("f\a", name, number)))
        return where([stacks], folder=str(tmp_path), started=started)[0]

    assert line().startswith("100%  a\\x1b[2J.py:2  for x in get('\\x1b]0;")
    assert "aB3" not in line() and line(number=1).endswith(":1  token = f(x)")
    for text in line(started=1), line(number=9), line("pipe.py"), line("absent.py"):
        assert text.endswith("  f\\x07")


@pytest.mark.parametrize("cells", [20, 40, 80])
def test_no_line_is_wider_than_asked(cells):
    found = as_lines(answer_of(ranks(8, [3], (100, own("模型" * 30, 88), *ALL_REDUCE))), cells)
    assert max(map(width, found)) == cells
    assert "rank" in as_text(found)


def speedscope(*profiles):
    frames = [{"name": "thread (7)", "file": "", "line": 0}, {"name": "f", "file": "a", "line": 3}]
    listed = [{"name": name, "samples": samples} for name, samples in profiles]
    return json.dumps({"profiles": listed, "shared": {"frames": frames}}).encode()


def test_the_main_thread_is_known_by_its_id_or_by_its_name():
    titles = '7 Thread 7 ""', '7 Thread 8 "a\n"b"', '9 Thread 0x7F3A "MainThread"', "11 Thread 1"
    found = parse(speedscope(*((f"Process {each}", [[0, 1], [0, 1]]) for each in titles)), 1)
    assert parse(speedscope(('Thread 5 ""', [[1]])), 5)[5][0].is_main
    mains = {pid: [each.is_main for each in threads] for pid, threads in found.items()}
    assert mains == {7: [True, False], 9: [True], 11: [False]}
    assert ProcessStacks(11, found[11]).lines == {Frame("f", "a", 3): 2}


@given(st.lists(st.lists(st.integers(-2, 3))), st.integers(0, 400), st.binary(max_size=3))
def test_any_file_is_read_or_refused(samples, cut, junk):
    whole = speedscope(("Process 7 Thread 7", samples))
    for pid, threads in parse(whole, 7).items():
        assert ProcessStacks(pid, threads).samples.total() == len(samples)
    try:
        parse(whole[:cut] + junk + whole[cut + 1 :], 7)
    except ValueError as error:
        assert str(error)
