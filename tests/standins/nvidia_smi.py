"""A stand-in nvidia-smi. It prints the file $FAKE_SMI, which gpu_machine.py keeps, in the forms
of the real tool. It does not ask the stand-in NVML, so either of them can be made to lie."""

import json
import os
import sys
import time

WORDS = sys.argv[1:]


def state():
    with open(os.environ["FAKE_SMI"]) as file:
        return json.load(file)


def option(name):
    return WORDS[WORDS.index(name) + 1]


def chosen():
    return next(gpu for gpu in state()["gpus"] if gpu["fields"]["uuid"] == option("-i"))


def each_second():
    for second in range(int(option("-c"))):
        time.sleep(state()["second"] if second else 0)
        yield chosen()


def query_gpu(names):
    gpus = state()["gpus"]
    for name in names:
        if name not in gpus[0]["fields"]:
            print(f'Field "{name}" is not a valid field to query.\n')
            sys.exit(2)
    for gpu in gpus:
        print(*(gpu["fields"][name] for name in names), sep=", ")


def query_compute_apps(names):
    for gpu in state()["gpus"]:
        for pid, size, _ in gpu["processes"]:
            row = {"gpu_uuid": gpu["fields"]["uuid"], "pid": pid, "used_gpu_memory": size >> 20}
            print(*(row[name] for name in names), sep=", ")


def command_name(pid):
    try:
        with open(f"/proc/{pid}/comm") as file:
            return file.read().strip()
    except OSError:
        return "-"


def pmon():
    print("# gpu         pid   type     sm    mem    enc    dec    jpg    ofa    command ")
    print("# Idx           #    C/G      %      %      %      %      %      %    name ")
    for gpu in each_second():
        for pid, _, percent in gpu["processes"] or [("-", 0, 0)]:
            cells = [gpu["fields"]["index"], pid, "C", percent or "-", *"-----", command_name(pid)]
            print("".join(f" {cell:>6}" for cell in cells))


def dmon():
    names = ["rxpci", "txpci"] if option("-s") == "t" else ["sm", "smutil"]
    print("# gpu", *names, "\n# Idx", *("%" for _ in names))
    for gpu in each_second():
        print("   ", gpu["fields"]["index"], *(gpu["dmon"][name] for name in names))


def topo():
    rows = state()["topology"]
    names = [f"GPU{index}" for index in range(len(rows))]
    print("\t\x1b[4m" + "\t".join(names) + "\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m")
    for name, row in zip(names, rows, strict=True):
        print(name, *row, "", "N/A", sep="\t")
    print("\nLegend:\n\n  X    = Self")


def nvlink():
    print(f"GPU 0: stand-in (UUID: {option('-i')})")
    for direction in ("Tx", "Rx"):
        print(f"\t Link 0: Data {direction}: 4096 KiB")


def main():
    first, _, names = WORDS[0].partition("=")
    if first == "--query-gpu":
        query_gpu(names.split(","))
    elif first == "--query-compute-apps":
        query_compute_apps(names.split(","))
    elif first == "-L":
        query_gpu(["name", "uuid"])
    elif first == "-l":
        while True:
            query_gpu(["name"])
            time.sleep(int(option("-l")))
    else:
        {"pmon": pmon, "dmon": dmon, "topo": topo, "nvlink": nvlink}[first]()


if __name__ == "__main__":
    main()
