"""AMD and Intel GPUs, in a tree that is laid out as the kernel lays out /sys.

Each card is a real folder below its bridges, with relative links to it from bus/ and class/.
Clients are real processes that hold the nodes, and their fdinfo is a file under the same root.
"""

import os
import subprocess
import threading
import time

from tests.standins import gpu_metrics

GIB, MIB = 1 << 30, 1 << 20
KFD = "/sys/devices/virtual/kfd/kfd"
# ROCm's order, which is not the bus's.
MI300X_BUSES = 0x65, 0x45, 0x05, 0x25, 0xE5, 0xC5, 0x85, 0xA5
MI300X_RESERVE = 284 * MIB
_LISTS = {
    "/usr/share/libdrm/amdgpu.ids": "# Names\n1.0.0\n744C,\tCC,\tAMD Radeon RX 7900 XT\n"
    "744C,\tC8,\tAMD Radeon RX 7900 XTX\n",
    "/usr/share/misc/pci.ids": "#\n1000  Storage\n\t56a5  A storage controller\n1002  AMD\n"
    "\t15bf  Phoenix1\n8086  Intel\n\t56a1  DG2 [Arc A750]\n\t\t1849 6004  A board\n"
    "# A remark\n\t56a5  DG2 [Arc A380]\n\te20b  Battlemage G21 [Arc B580]\n",
}


def _link(speed, lanes, best=None):
    rate, top = (f"{each:.1f} GT/s PCIe" for each in (speed, best or speed))
    names = "current_link_speed", "current_link_width", "max_link_speed", "max_link_width"
    return dict(zip(names, (rate, lanes, top, lanes), strict=True))


def _sensors(kind, **by_label):
    """Each value is the sensor's number, and its files."""
    return {
        f"{kind}{number}_{suffix}": value
        for label, (number, files) in by_label.items()
        for suffix, value in {"label": label, **files}.items()
    }


class Card:
    def __init__(self, tree, path, driver, number):
        self.tree, self.path, self.driver, self.number = tree, path, driver, number
        self.address = os.path.basename(path)
        self.hwmon = f"hwmon/hwmon{20 - number % 17}"
        self.primary = f"drm/card{number}"
        self.render_node = f"renderD{127 + number}"
        self.gpu_ids = []

    def file(self, name):
        return self.tree.root / self.path.lstrip("/") / name

    def set(self, files):
        self.tree.write(self.path, files)

    def sense(self, **files):
        self.tree.write(f"{self.path}/{self.hwmon}", files)

    def sleep(self, is_asleep=True):
        self.set({"power/runtime_status": "suspended" if is_asleep else "active"})


class Tree:
    """`spawn` starts a process as Popen does, and sees to its end."""

    def __init__(self, root, spawn, counting_period=0.03):
        self.root, self._spawn, self._period = root, spawn, counting_period
        self._next_card, self._next_node, self._next_client = 1, 1, 1
        self._gpu_ids = []
        self._counters, self._lock, self._closed = {}, threading.Lock(), threading.Event()
        self._counting = None
        for path, text in _LISTS.items():
            self.write(os.path.dirname(path), {os.path.basename(path): text})

    def close(self):
        self._closed.set()
        if self._counting:
            self._counting.join()

    def write(self, folder, files):
        """Each file appears whole, as in sysfs."""
        for name, content in files.items():
            path = self.root / folder.lstrip("/") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else f"{content}\n".encode()
            if path.exists():
                (partial := self.root / f"partial-{threading.get_ident()}").write_bytes(data)
                partial.replace(path)
            else:
                path.write_bytes(data)

    def link(self, path, target):
        link, real = self.root / path.lstrip("/"), self.root / target.lstrip("/")
        for folder in (link.parent, real):
            folder.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(os.path.relpath(real, link.parent))

    def count(self, path, text_at):
        """Keeps a file at `text_at(seconds since now)`."""
        began = time.monotonic()
        folder, name = os.path.split(path)
        with self._lock:
            self._counters[path] = lambda: self.write(
                folder, {name: text_at(time.monotonic() - began)}
            )
            self._counters[path]()
        if not self._counting:
            self._counting = threading.Thread(target=self._keep_counting, daemon=True)
            self._counting.start()

    def _keep_counting(self):
        while not self._closed.wait(self._period):
            with self._lock:
                for update in self._counters.values():
                    update()

    def function(self, path, pci_id, pci_class, driver, files):
        address, (vendor, device) = os.path.basename(path), pci_id.split(":")
        facts = {"DRIVER": driver, "PCI_ID": pci_id.upper(), "PCI_SLOT_NAME": address}
        uevent = "\n".join(f"{key}={value}" for key, value in facts.items() if value)
        ids = {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": pci_class}
        self.write(path, {"uevent": uevent, **ids, **files})
        self.link(f"/sys/bus/pci/devices/{address}", path)
        self.link(f"{path}/subsystem", "/sys/bus/pci")
        if driver:
            self.link(f"{path}/driver", f"/sys/bus/pci/drivers/{driver}")

    def _nodes(self, path):
        """The card's number. A boot console has had card0."""
        number, self._next_card = self._next_card, self._next_card + 1
        for name, minor in ((f"card{number}", number), (f"renderD{127 + number}", 127 + number)):
            self.write(f"{path}/drm/{name}", {"dev": f"226:{minor}"})
            self.link(f"{path}/drm/{name}/device", path)
            self.link(f"/sys/class/drm/{name}", f"{path}/drm/{name}")
            self.write("/dev/dri", {name: ""})
        return number

    def card(self, bus, pci_id, driver, files, sensors, ports=(), pci_class="0x030000"):
        """`ports` are the bridges above it, from the root port down: each an id and its link."""
        root_bus = bus & 0xE0 if len(ports) > 1 else 0
        path = f"/sys/devices/pci0000:{root_bus:02x}"
        for depth, (id, link) in enumerate(ports):
            slot = (
                f"{bus - len(ports) + depth:02x}:00.0"
                if depth
                else f"{root_bus:02x}:{bus % 31 + 1:02x}.1"
            )
            path += f"/0000:{slot}"
            self.function(path, id, "0x060400", "pcieport", link)
        path += f"/0000:{bus:02x}:00.0" if ports else "/0000:00:02.0"
        power = {
            "power/runtime_status": "active",
            "power/control": "on",
            "power/runtime_suspended_time": 0,
        }
        usual = {"numa_node": -1, "local_cpulist": "0-15", "revision": "0x00"}
        self.function(path, pci_id, pci_class, driver, power | usual | files)
        self.write(f"/sys/module/{driver}", {"initstate": "live"})
        card = Card(self, path, driver, self._nodes(path))
        if sensors:
            card.sense(name=driver, **sensors, **{"power/runtime_status": "unsupported"})
            self.link(f"{path}/{card.hwmon}/device", path)
            self.link(f"/sys/class/{card.hwmon}", f"{path}/{card.hwmon}")
        return card

    def connector(self, card, is_enabled):
        name = f"card{card.number}-DP-1"
        folder = f"{card.path}/{card.primary}/{name}"
        self.write(folder, {"enabled": "enabled" if is_enabled else "disabled", "dpms": "On"})
        self.link(f"/sys/class/drm/{name}", folder)

    def _kfd_node(self, card, target, partition=0, size=0, **more):
        if self._next_node == 1:
            self.write(f"{KFD}/topology", {"generation_id": 1, "nodes/0/gpu_id": 0})
            self.write(
                f"{KFD}/topology/nodes/0", {"properties": "cpu_cores_count 16\nsimd_count 0"}
            )
            for folder in ("proc", "topology/nodes/0/io_links", "topology/nodes/0/p2p_links"):
                (self.root / KFD[1:] / folder).mkdir()
            self.link("/sys/class/kfd/kfd", KFD)
            self.write("/dev", {"kfd": ""})
        number, self._next_node = self._next_node, self._next_node + 1
        facts = {
            "simd_count": 192,
            "array_count": 12,
            "simd_arrays_per_engine": 2,
            "cu_per_simd_array": 8,
            "gfx_target_version": target,
            "vendor_id": 0x1002,
            "location_id": int(card.address[5:7], 16) << 8 | partition,
            "domain": 0,
            "hive_id": 0,
            "drm_render_minor": 127 + card.number + partition,
        }
        card.gpu_ids.append(gpu_id := 61000 - 739 * number)
        self._gpu_ids.append(gpu_id)
        files = {
            "gpu_id": gpu_id,
            "name": "ip discovery",
            "io_links/0/properties": f"type 2\nnode_from {number}\nnode_to 0\nweight 20\n"
            "min_bandwidth 0\nmax_bandwidth 0\nflags 1",
            "properties": "\n".join(f"{key} {value}" for key, value in (facts | more).items()),
            "mem_banks/0/properties": f"heap_type 1\nsize_in_bytes {size}",
        }
        self.write(f"{KFD}/topology/nodes/{number}", files)
        (self.root / KFD[1:] / f"topology/nodes/{number}/p2p_links").mkdir()

    def radeon(self, bus=0x03, target=110000):
        """An RX 7900 XTX at work, in a Gen 3 x8 slot."""
        files = {
            "revision": "0xc8",
            "product_name": "",
            "unique_id": f"5eed0000000000{bus:02x}",
            "gpu_busy_percent": 61,
            "mem_busy_percent": 17,
            "mem_info_vram_total": 24 * GIB,
            "mem_info_vram_used": 4 * GIB + 26 * MIB,
            "mem_info_vis_vram_used": 200 * MIB,
            "mem_info_gtt_total": 16 * GIB,
            "mem_info_gtt_used": 60 * MIB,
            "pp_dpm_sclk": "S: 19Mhz\n0: 500Mhz\n1: 2526Mhz\n2: 2304Mhz *",
            "gpu_metrics": radeon_metrics(throttle_bits=1 | 1 << 36),
            **_link(16, 16),
        }
        sensors = {
            **_sensors(
                "temp",
                edge=(1, {"input": 64000, "crit": 100000}),
                junction=(2, {"input": 81000, "crit": 110000}),
                mem=(3, {"input": 72000, "crit": 108000}),
            ),
            **_sensors(
                "freq", sclk=(1, {"input": 2304 * 10**6}), mclk=(2, {"input": 1249 * 10**6})
            ),
            **_sensors("power", PPT=(1, {"average": 287 * 10**6, "cap": 339 * 10**6})),
            **_sensors("in", vddgfx=(0, {"input": 912})),
            "pwm1": 102,
            "pwm1_max": 255,
            "fan1_input": 1450,
        }
        ports = (
            ("1022:14db", _link(8, 8)),
            ("1002:1478", _link(8, 8, 16) | {"max_link_width": 16}),
            ("1002:1479", _link(16, 16)),
        )
        card = self.card(bus, "1002:744c", "amdgpu", files, sensors, ports)
        self._kfd_node(card, target, size=24 * GIB, unique_id=int(files["unique_id"], 16))
        return card

    def apu(self):
        files = {
            "gpu_busy_percent": 3,
            "mem_info_vram_total": 512 * MIB,
            "mem_info_vram_used": 490 * MIB,
            "mem_info_gtt_total": 15 * GIB,
            "mem_info_gtt_used": 3 * GIB,
            "gpu_metrics": gpu_metrics.table((2, 2), throttle_bits=0),
            **_link(16, 16),
        }
        sensors = {
            **_sensors("temp", edge=(1, {"input": 38000})),
            **_sensors("power", PPT=(1, {"input": 9_800_000})),
            **_sensors("in", vddgfx=(0, {"input": 0}), vddnb=(1, {"input": 0})),
        }
        ports = [("1022:14eb", _link(16, 16))]
        card = self.card(0xC1, "1002:15bf", "amdgpu", files, sensors, ports, "0x038000")
        self._kfd_node(card, 110003, size=15 * GIB)
        return card

    def mi300x(self, versions=((1, 8),) * 8, partitions=1, hives=1):
        """Idle ones, in ROCm's order: one for each revision of gpu_metrics that is given."""
        cards = []
        for position, (bus, version) in enumerate(zip(MI300X_BUSES, versions, strict=False)):
            files = {
                "product_name": "AMD Instinct MI300X OAM",
                "unique_id": f"{bus:02x}c0ffee00000001",
                "numa_node": bus >> 7,
                "current_compute_partition": {1: "SPX", 2: "DPX", 8: "CPX"}[partitions],
                "current_memory_partition": "NPS1",
                "gpu_busy_percent": 0,
                "mem_busy_percent": 0,
                "mem_info_vram_total": 192 * GIB,
                "mem_info_vram_used": MI300X_RESERVE,
                "pp_dpm_sclk": "0: 500Mhz\n1: 2100Mhz\nS: 132Mhz *",
                "gpu_metrics": mi300x_metrics(version, [[0] * (8 // partitions)] * partitions),
                "ras/features": "feature mask: 0x0000408f",
                "ras/umc_err_count": "ue: 0\nce: 3\nde: 0",
                "ras/gpu_vram_bad_pages": b"",
                **_link(32, 16),
            }
            sensors = {
                **_sensors(
                    "temp",
                    junction=(2, {"input": 41000, "crit": 100000}),
                    mem=(3, {"input": 35000}),
                ),
                **_sensors(
                    "freq", sclk=(1, {"input": 132 * 10**6}), mclk=(2, {"input": 900 * 10**6})
                ),
                **_sensors("power", PPT=(1, {"input": 137 * 10**6, "cap": 750 * 10**6})),
            }
            ports = [(id, _link(32, 16)) for id in ("1022:14ab", "1002:1500", "1002:1501")]
            card = self.card(bus, "1002:74a1", "amdgpu", files, sensors, ports, "0x120000")
            for extra in range(7):
                path = f"/sys/devices/platform/amdgpu_xcp_{7 * position + extra}"
                self.write(path, {"uevent": f"MODALIAS=platform:{os.path.basename(path)}"})
                self._nodes(path)
            facts = {"hive_id": 2**63 + 1 + position * hives // 8, "num_xcc": 8 // partitions}
            for partition in range(partitions):
                unique = int(files["unique_id"], 16)
                self._kfd_node(
                    card, 90402, partition, 192 * GIB // partitions, unique_id=unique, **facts
                )
            cards.append(card)
        return cards

    def arc(self, driver, bus=0x0B, watts=40, awake=0.7):
        """An A380 under i915, or a B580 under xe, in a Gen 4 x8 slot."""
        inner = _link(2.5, 1)
        ports = ("8086:460d", _link(16, 16)), ("8086:4fa1", _link(16, 8)), ("8086:4fa4", inner)
        if driver == "i915":
            sensors = {"temp1_input": 55000, "power1_max": 55 * 10**6, "fan1_input": 945}
        else:
            sensors = {
                **_sensors("temp", pkg=(2, {"input": 55000}), vram=(3, {"input": 58000})),
                **_sensors("energy", card=(1, {}), pkg=(2, {"input": 19_000_000})),
                "power1_cap": 190 * 10**6,
                "power1_crit": 380 * 10**6,
                "fan1_input": 0,
                "fan2_input": 1080,
                "fan2_max": 2160,
            }
        pci_id = "8086:56a5" if driver == "i915" else "8086:e20b"
        card = self.card(bus, pci_id, driver, inner, sensors, ports)
        self.count(
            f"{card.path}/{card.hwmon}/energy1_input", lambda t: int((25000 + watts * t) * 1e6)
        )
        return self._with_gt(card, awake)

    def intel_integrated(self):
        files = {"current_link_speed": "Unknown", "current_link_width": 0}
        return self._with_gt(self.card(0, "8086:9a49", "xe", files, None), 0)

    def _with_gt(self, card, awake):
        if card.driver == "i915":
            gt = f"{card.primary}/gt/gt0"
            idle, card.throttle = f"{gt}/rc6_residency_ms", f"{gt}/throttle_reason_"
            clocks = f"{card.primary}/gt_act_freq_mhz", f"{card.primary}/gt_RP0_freq_mhz"
            card.is_throttled = f"{gt}/throttle_reason_status"
        else:
            gt = "tile0/gt0"
            idle, card.throttle = f"{gt}/gtidle/idle_residency_ms", f"{gt}/freq0/throttle/reason_"
            clocks = f"{gt}/freq0/act_freq", f"{gt}/freq0/rp0_freq"
            card.is_throttled = f"{gt}/freq0/throttle/status"
        card.set(dict(zip(clocks, (2000, 2450), strict=True)) | {card.is_throttled: 0})
        # An idle one runs ahead, so that a late update of the file never looks like work.
        self.count(
            f"{card.path}/{idle}", lambda t: 6534 + int(1000 * t * (1 - awake if awake else 9))
        )
        return card

    def holder(self, *nodes, command=("sleep", "600"), spare=0, **options):
        """A process with a descriptor on each of these files in /dev. Gives its pid, and those."""
        paths = [self.root / "dev" / node for node in nodes] + [os.devnull] * spare
        descriptors = [os.open(path, os.O_RDONLY) for path in paths]
        pid = self._spawn(*command, pass_fds=descriptors, stdin=subprocess.DEVNULL, **options).pid
        for each in descriptors:
            os.close(each)
        return pid, descriptors[: len(nodes)]

    def describe(self, card, pid, descriptors, memory, share=0.0, engine=None):
        """Makes the descriptors show one new client, which keeps an engine busy for that share."""
        client, self._next_client = self._next_client, self._next_client + 1
        for descriptor in descriptors:
            folder = f"/proc/{pid}/fdinfo"
            if share or card.driver == "xe":
                self.count(
                    f"{folder}/{descriptor}",
                    lambda t: fdinfo(card, client, memory, share, t + 50, engine),
                )
            else:
                self.write(folder, {str(descriptor): fdinfo(card, client, memory, 0, 0, engine)})

    def client(self, card, memory, share=0.0, engine=None, copies=1, **options):
        pid, descriptors = self.holder(*[f"dri/{card.render_node}"] * copies, **options)
        self.describe(card, pid, descriptors, memory, share, engine)
        return pid

    def kfd_process(self, pid, sizes):
        """KFD's folder for a pid of the host. `sizes` are by gpu_id."""
        files = {f"vram_{id}": sizes.get(id, 0) for id in self._gpu_ids}
        files |= {f"queues/{n}/gpuid": str(id).encode() for n, id in enumerate(sizes)}
        self.write(f"{KFD}/new", files)
        (self.root / KFD[1:] / "new").rename(self.root / KFD[1:] / f"proc/{pid}")

    def rocm(self, cards, card, memory, partition=0, host_pid=None, **options):
        """A process that has opened all of `cards`, as ROCm does, and uses one."""
        nodes = [f"dri/{each.render_node}" for each in cards]
        pid, descriptors = self.holder(*nodes, "kfd", **options)
        for each, descriptor in zip(cards, descriptors, strict=False):
            self.describe(each, pid, [descriptor], memory if each is card else 2 * MIB)
        self.kfd_process(host_pid or pid, {card.gpu_ids[partition]: memory})
        return pid


def radeon_metrics(**values):
    usual = {
        "edge": 64,
        "junction": 81,
        "utilization": 61,
        "watts": 287,
        "energy": 0,
        "lanes": 8,
        "speed": 80,
    }
    return gpu_metrics.table((1, 3), **usual | values)


def mi300x_metrics(version, partitions=(), **values):
    usual = {
        "junction": 41,
        "memory_celsius": 35,
        "watts": 137,
        "utilization": 0,
        "memory_percent": 0,
    }
    usual |= {
        "energy": 5000 << 16,
        "lanes": 16,
        "speed": 320,
        "clock": [132] * 8,
        "memory_clock": 900,
    }
    usual |= {"samples": 1000, "throttled": [0, 7, 0, 0, 0]}
    return gpu_metrics.table(version, partitions, **usual | values)


def fdinfo(card, client, memory, share, seconds, engine):
    lines = [
        "pos:\t0",
        "flags:\t02100002",
        f"drm-driver:\t{card.driver}",
        f"drm-client-id:\t{client}",
    ]
    lines.append(f"drm-pdev:\t{card.address}")
    busy = int(share * seconds * 1e9)
    if card.driver == "amdgpu":
        lines += [f"drm-memory-vram:\t{memory >> 10} KiB", "drm-memory-gtt: \t2048 KiB"]
        lines += [f"drm-resident-vram:\t{memory >> 20} MiB", f"drm-total-vram:\t{memory >> 19} MiB"]
        lines += [f"drm-engine-{engine or 'compute'}:\t{busy} ns"] if share else []
    elif card.driver == "i915":
        lines += [f"drm-resident-local0:\t{memory >> 10} KiB", "drm-resident-system0:\t8 MiB"]
        lines += ["drm-engine-copy:\t0 ns", f"drm-engine-{engine or 'compute'}:\t{4 * busy} ns"]
        lines.append(f"drm-engine-capacity-{engine or 'compute'}:\t4")
    else:
        cycles = int(19.2e6 * seconds)
        lines += [f"drm-resident-vram0:\t{memory}", "drm-resident-gtt:\t4 MiB"]
        lines += [f"drm-cycles-{engine or 'ccs'}:\t{int(share * cycles)}"]
        lines += [f"drm-total-cycles-{engine or 'ccs'}:\t{cycles + 10**9}"]
    return "\n".join(lines)
