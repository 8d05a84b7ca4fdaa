"""How long the user waits when something hangs. Each figure is the slowest of five."""

import time
from contextlib import closing

from tests.benchmark.workload import print_table
from tests.machine import Machine
from tests.standins.sshd import free_port
from tests.standins.tpu import TpuJob, install_chips, usual_metrics


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def once_with_a_hung_gpu(machine):
    machine.gpus(8).fault(3, "*", "hang")
    return timed(machine.snapshot)


def quit_with_a_hung_gpu(machine):
    machine.gpus(8).fault(3, "nvmlDeviceGetPowerUsage", "hang")
    terminal = machine.terminal()
    terminal.wait_for("unresponsive")
    terminal.send("q")
    return timed(terminal.exit_status)


def doctor_with_a_hung_driver(machine):
    machine.gpus(8).fault(None, "nvmlInitWithFlags", "hang")
    return timed(lambda: machine.accmon("doctor", status=1))


def doctor_on_a_healthy_machine(machine):
    machine.gpus(8)
    return timed(lambda: machine.accmon("doctor"))


def doctor_with_a_hung_cuinit(machine):
    machine.gpus(8).set(None, {"cuda.init": "hang"})
    return timed(lambda: machine.accmon("doctor"))


def once_with_a_hung_tpu_server(machine):
    job = TpuJob(machine, install_chips(machine), dict.fromkeys(usual_metrics([0]), "hang"))
    return timed(lambda: machine.snapshot("--tpu-address", job.address))


def a_later_tpu_job_appears(machine):
    chips, port = install_chips(machine), free_port()
    stream = machine.stream("--interval", "1", "--tpu-address", f"localhost:{port}")
    stream.next()
    TpuJob(machine, chips, usual_metrics(range(4)), port)
    return timed(lambda: stream.until(lambda each: each["devices"][0]["utilization_percent"]))


CASES = (
    ("`--once`, with one hung GPU", once_with_a_hung_gpu, 5),
    ("`q`, with one hung GPU", quit_with_a_hung_gpu, 1),
    ("`doctor`, on a healthy machine", doctor_on_a_healthy_machine, 3),
    ("`doctor`, with a hung driver", doctor_with_a_hung_driver, 10),
    ("`doctor`, with a hung `cuInit`", doctor_with_a_hung_cuinit, 10),
    ("`--once`, with a hung TPU server", once_with_a_hung_tpu_server, 3),
    ("A TPU job appears after its server starts", a_later_tpu_job_appears, 2),
)


def run(directory):
    def attempt(case, number):
        with closing(Machine(directory / f"{case.__name__}{number}")) as machine:
            return case(machine)

    rows = [
        (title, f"{max(attempt(case, number) for number in range(5)):.1f}", limit)
        for title, case, limit in CASES
    ]
    print_table(["", "Seconds", "Limit"], rows)
