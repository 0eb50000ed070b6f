"""A node's health, from the output of tools that only read. docs/accepting.md gives each limit's source."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from perf_recipes.accept.smi import SmiGpu, read_smi
from perf_recipes.config import GPUS
from perf_recipes.config.gpus import is_rack
from perf_recipes.fabric.references import gpu_named
from perf_recipes.logs.failures import FailureReader

TOOLS = {
    "smi": ["nvidia-smi", "-q", "-x"],
    "nvlink": ["nvidia-smi", "nvlink", "-s"],
    "ibstat": ["ibstat"],
    "dmesg": ["dmesg"],
    "imex": ["ls", "/dev/nvidia-caps-imex-channels"],
}
CHECKS = {
    "gpus": "GPU count and model",
    "driver": "Drivers agree",
    "ecc": "ECC errors",
    "row_remaps": "Row remaps",
    "throttling": "Throttling",
    "nvlink": "NVLink links",
    "fabric_state": "NVLink fabric state",
    "imex": "IMEX channels",
    "network_ports": "Network ports",
    "xids": "Recent Xids",
}
XID_HOURS = 24
_MOST_CORRECTABLE = {"sram": 10_000, "dram": 20_000_000}
_MOST_REMAPS = 512
_LINKS = {"Ampere": 12, "Hopper": 18, "Blackwell": 18}
_SLOWDOWNS = {"hwslowdown": "hardware", "thermalslowdown": "thermal", "powerbrakeslowdown": "power brake"}


class NotChecked(Exception):
    """Why there is no evidence either way."""


@dataclass(slots=True)
class Health:
    """Each check that was asked for is in `faults`, in `unchecked`, or sound.

    Attributes:
        domain: The NVLink domain that its GPUs report.
    """

    faults: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    driver: str | None = None
    product: str | None = None
    domain: str | None = None


@dataclass(frozen=True, slots=True)
class Expected:
    """What a sound node has."""

    gpu: str
    network_ports: int
    port_gbps: int


def read_health(tools: Mapping[str, tuple[int | None, str]], uptime_s: float, expected: Expected) -> Health:
    """`tools` has each one's exit status and output. The status is `None` for a tool that the node lacks."""
    return _Node(tools, uptime_s, expected).read()


class _Node:
    def __init__(self, tools: Mapping[str, tuple[int | None, str]], uptime_s: float, expected: Expected) -> None:
        self._tools, self._uptime_s, self._expected = tools, uptime_s, expected
        driver, self._found = read_smi(tools.get("smi", (None, ""))[1])
        product = next((gpu.value("productname") for gpu in self._found), None)
        self._health = Health(driver=driver, product=product)

    def read(self) -> Health:
        for name in CHECKS:
            check: Callable[[], Iterator[str]] = getattr(self, f"_{name}")
            faults = []
            try:
                for fault in check():
                    faults.append(fault)
            except NotChecked as error:
                self._health.unchecked[name] = str(error)
            if faults:
                more = f"; and {len(faults) - 2} more" * (len(faults) > 2)
                self._health.faults[name] = "; ".join(faults[:2]) + more
                self._health.unchecked.pop(name, None)
        return self._health

    def _output(self, tool: str) -> str:
        status, text = self._tools.get(tool, (None, ""))
        if status is None:
            raise NotChecked(f"{TOOLS[tool][0]} is missing")
        if status or not text.strip():
            raise NotChecked(
                f"`{' '.join(TOOLS[tool])}` gave {repr(text.strip()[:120]) if text.strip() else 'nothing'}"
            )
        return text

    def _each(self, pattern: str, what: str) -> Iterator[tuple[SmiGpu, dict[str, str]]]:
        """The GPUs that report such fields. It is not checked unless all do."""
        if not self._found:
            self._output("smi")
            raise NotChecked("nvidia-smi's output lists no GPU, or is truncated")
        yield from ((gpu, values) for gpu in self._found if (values := gpu.values(pattern)))
        if silent := [gpu for gpu in self._found if not gpu.values(pattern)]:
            raise NotChecked(f"GPU {silent[0].bus} does not report {what}")

    def _gpus(self) -> Iterator[str]:
        status, text = self._tools.get("smi", (None, ""))
        if status and not self._found:
            yield f"nvidia-smi failed: {text.strip()[:160]}"
        whole = GPUS[self._expected.gpu].gpus_per_node
        for gpu, names in self._each("productname", "its model"):
            product, action = names["productname"], gpu.value("gpurecoveryaction")
            if gpu.error:
                yield f"GPU {gpu.bus} reports {gpu.error!r}"
            elif (model := gpu_named(product)) is None and self._expected.gpu == "vrnvl72":
                self._health.unchecked["gpus"] = (
                    f"the product name of vrnvl72 is not known, so {product} cannot be verified"
                )
            elif model != self._expected.gpu:
                yield f"GPU {gpu.bus} is {product}, not {self._expected.gpu}"
            if action not in (None, "None") or "Yes" in gpu.values("gpuresetstatus/.*").values():
                yield f"GPU {gpu.bus} requires recovery: {action or 'a reset'}"
        if len(self._found) != whole:
            yield f"the node has {len(self._found)} GPUs, not {whole}"

    def _driver(self) -> Iterator[str]:
        """Whether it agrees with the others' is judged over the cluster."""
        if not self._health.driver:
            self._output("smi")
            raise NotChecked("nvidia-smi reports no driver version")
        yield from ()

    def _ecc(self) -> Iterator[str]:
        for gpu, counters in self._each(r"eccerrors/(volatile|aggregate)/[sd]ram\w+", "ECC counts. Is ECC on?"):
            for path, value in counters.items():
                _, span, name = path.split("/")
                memory, count = name[:4], int(value) if value.isdecimal() else 0
                kind = "uncorrectable" if "uncorrectable" in name else "correctable"
                words = f"GPU {gpu.bus} has {count:,} {span} {kind} {memory.upper()} errors"
                if value == "Yes":
                    yield f"GPU {gpu.bus} has exceeded its SRAM error threshold"
                elif count and (span, memory, kind) == ("aggregate", "dram", "uncorrectable"):
                    self._health.notes.append(words)  # Remapping mends these.
                elif count > (0 if kind == "uncorrectable" else _MOST_CORRECTABLE[memory]):
                    yield words

    def _row_remaps(self) -> Iterator[str]:
        for gpu, rows in self._each(r"remappedrows/\w*(pending|failure|unc)\w*", "remapped rows"):
            for path, value in rows.items():
                if value == "Yes":
                    yield f"GPU {gpu.bus} has a {'pending' if 'pending' in path else 'failed'} row remap"
                elif value.isdecimal() and int(value) > _MOST_REMAPS:
                    yield f"GPU {gpu.bus} has {value} rows remapped for uncorrectable errors"

    def _throttling(self) -> Iterator[str]:
        for gpu, reasons in self._each(r"clocks(event|throttle)reasons/.*slowdown", "its clock throttle reasons"):
            active = [path for path, value in reasons.items() if value == "Active"]
            if kinds := [kind for end, kind in _SLOWDOWNS.items() if any(path.endswith(end) for path in active)]:
                yield f"GPU {gpu.bus} is in {' and '.join(kinds)} slowdown"

    def _nvlink(self) -> Iterator[str]:
        text = self._tools.get("nvlink", (None, ""))[1]
        parts = re.split(r"^GPU (\d+):.*$", text if "inactive" in text else self._output("nvlink"), flags=re.MULTILINE)
        links = {
            gpu: [float(rate) for rate in re.findall(r"Link \d+: (\d+(?:\.\d+)?) GB/s", lines)]
            for gpu, lines in zip(parts[1::2], parts[2::2], strict=True)
        }
        record = GPUS[self._expected.gpu]
        whole = _LINKS.get(record.architecture) or max([1, *map(len, links.values())])
        for gpu, rates in links.items():
            if len(rates) < whole:
                yield f"GPU {gpu} has {len(rates)} of {whole} NVLink links active"
            elif min(rates) < 0.95 * record.nvlink_gbps / whole:
                yield f"GPU {gpu} has an NVLink link at {min(rates):g} GB/s"
        if len(links) < record.gpus_per_node:
            raise NotChecked(f"`nvidia-smi nvlink -s` lists {len(links)} of {record.gpus_per_node} GPUs")

    def _fabric_state(self) -> Iterator[str]:
        sound = {"state": "Completed", "status": "Success", "summary": "Healthy", "bandwidth": "Full"}
        sound |= {"routeunhealthy": "False"}
        domains = Counter[str]()
        for gpu, _ in self._each("fabric/state", "a fabric state"):
            for path, value in gpu.values(rf"fabric/(health/)?({'|'.join(sound)})").items():
                if value != sound[name := path.rpartition("/")[2]]:
                    yield f"GPU {gpu.bus} reports fabric {name.replace('route', 'route ')} {value!r}"
            if is_rack(self._expected.gpu):
                uuid = gpu.value("fabric/clusteruuid") or ""
                domains[f"{uuid}.{gpu.value('fabric/cliqueid')}" if uuid.strip("0-") else ""] += 1
        if "" in domains or len(domains) > 1:
            yield "the node's GPUs are not all in one multi-node NVLink domain"
        else:
            self._health.domain = next(iter(domains), None)

    def _imex(self) -> Iterator[str]:
        if self._tools.get("imex") == (0, "") or "channel" not in self._output("imex"):
            yield "the node has no IMEX channel"

    def _network_ports(self) -> Iterator[str]:
        """A spare port may be down. The `smi` devices are planes of the same adapters."""
        parts = re.split(r"^CA '(.*)'\s*$", self._output("ibstat"), flags=re.MULTILINE)
        active, down = 0, []
        for card, lines in zip(parts[1::2], parts[2::2], strict=True):
            for state, rate in re.findall(r"\bState: (\w+).*?Rate: (\d+)", lines, re.DOTALL):
                if not card.startswith("smi"):
                    active += state == "Active" and int(rate) >= self._expected.port_gbps
                    down += [card] * (state != "Active")
        if not parts[1:]:
            raise NotChecked("ibstat lists no adapter")
        if active < self._expected.network_ports:
            ports = f"{active} of {self._expected.network_ports} ports are active at {self._expected.port_gbps} Gb/s"
            yield ports + f" ({', '.join(down)} down)" * bool(down)

    def _xids(self) -> Iterator[str]:
        older = 0
        for number, line in enumerate(self._output("dmesg").splitlines(), 1):
            found = FailureReader().read(line, line, number) if "Xid (" in line else None
            if found and found.kind == "hardware":
                stamp = re.match(r"\[ *(\d+\.\d+)\]", line)
                if stamp and self._uptime_s - float(stamp[1]) > XID_HOURS * 3600:
                    older += 1
                else:
                    yield " ".join(line[max(line.index("Xid (") - 1, 0) :].split())[:120]
        if older:
            self._health.notes.append(f"its kernel log has {older} fatal Xids that are over {XID_HOURS} hours old")


def rule_of(check: str, expected: Expected) -> str:
    """What a node must show, in a few words."""
    return {
        "gpus": f"nvidia-smi: {GPUS[expected.gpu].gpus_per_node} x {expected.gpu}, none lost or requiring a reset",
        "driver": "nvidia-smi: one version on all nodes",
        "ecc": "nvidia-smi: none uncorrectable, and correctable errors within Azure's limits",
        "row_remaps": f"nvidia-smi: none pending or failed, at most {_MOST_REMAPS} remapped rows",
        "throttling": "nvidia-smi: no hardware, thermal or power brake slowdown",
        "nvlink": "nvidia-smi: every link active at full speed",
        "fabric_state": "nvidia-smi: completed and healthy",
        "imex": "a channel in /dev",
        "network_ports": f"ibstat: {expected.network_ports} active at {expected.port_gbps} Gb/s",
        "xids": f"dmesg: no fatal Xid or SXid in {XID_HOURS} hours",
    }[check]


def checks_for(gpu: str, network_ports: int, waived: Sequence[str], *, kubernetes: bool) -> list[str]:
    """Those that apply. An A100 has no fabric state, and a pod gets an IMEX channel only with a ComputeDomain."""
    applies = {
        "fabric_state": GPUS[gpu].architecture != "Ampere",
        "imex": is_rack(gpu) and not kubernetes,
        "network_ports": network_ports > 0,
    }
    return [name for name in CHECKS if applies.get(name, True) and name not in waived]
