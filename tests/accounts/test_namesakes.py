import pytest

from accmon.accounts.namesakes import differences_of
from accmon.model.snapshot import Job

RUNNING = "/env/bin/python3 train.py --lr {}".format
TYPED = "uv run train.py --lr {}".format


@pytest.mark.parametrize(
    "commands",
    [
        [(None, RUNNING(1)), (None, RUNNING(2))],
        [(TYPED(1), RUNNING(1)), (TYPED(2), None)],
        [("./train.sh", RUNNING(1)), ("./train.sh", RUNNING(2))],
        [(TYPED(1), RUNNING(1)), (None, RUNNING(2))],
    ],
    ids=["no runs", "one waits", "typed alike", "one is no run"],
)
def test_a_sweep_is_told_apart_by_the_argument_that_varies(commands):
    jobs = [(Job("", "process", "train.py", command=typed), seen) for typed, seen in commands]
    assert differences_of(jobs) == ["--lr 1", "--lr 2"]


def test_two_users_jobs_are_no_namesakes():
    jobs = [Job("", "process", "train.py", user=f"ml0{n}", command=TYPED(n)) for n in (1, 2)]
    assert differences_of([(job, None) for job in jobs]) == ["", ""]
