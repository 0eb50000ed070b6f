"""What `nvidia-smi -q` says of each GPU, from its XML or its text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree


@dataclass(frozen=True, slots=True)
class SmiGpu:
    """`fields` are by path, in lower case and without separators: `eccerrors/volatile/dramcorrectable`."""

    bus: str
    fields: dict[str, str]

    def values(self, pattern: str) -> dict[str, str]:
        """Those whose whole path matches, less the ones that the driver does not report."""
        found = {path: value for path, value in self.fields.items() if re.fullmatch(pattern, path)}
        return {path: value for path, value in found.items() if not _UNREPORTED.search(value)}

    def value(self, pattern: str) -> str | None:
        return next(iter(self.values(pattern).values()), None)

    @property
    def error(self) -> str | None:
        """What the driver prints in place of values for a GPU that it cannot reach."""
        return next((value for value in self.fields.values() if _UNREACHABLE.search(value)), None)


_UNREACHABLE = re.compile(r"GPU is lost|requires reset|Unknown Error|ERR!", re.IGNORECASE)
_UNREPORTED = re.compile(rf"^$|N/A|Not Supported|deprecated|Insufficient Permissions|{_UNREACHABLE.pattern}", re.I)


def read_smi(text: str) -> tuple[str | None, list[SmiGpu]]:
    """The driver's version and the GPUs. Output that is cut or garbled has neither."""
    if "<nvidia_smi_log>" not in text:
        return _from_text(text)
    try:
        root = ElementTree.fromstring(text[text.index("<nvidia_smi_log>") :])
    except ElementTree.ParseError:
        return None, []
    return root.findtext("driver_version"), [SmiGpu(gpu.get("id", ""), dict(_leaves(gpu))) for gpu in root.iter("gpu")]


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _leaves(element: ElementTree.Element, path: str = "") -> Iterator[tuple[str, str]]:
    for child in element:
        if len(child):
            yield from _leaves(child, f"{path}{_key(child.tag)}/")
        else:
            yield path + _key(child.tag), (child.text or "").strip()


def _from_text(text: str) -> tuple[str | None, list[SmiGpu]]:
    driver = re.search(r"^Driver Version *: (\S+)", text, re.MULTILINE)
    gpus, above = list[SmiGpu](), list[tuple[int, str]]()
    for line in text.splitlines():
        if found := re.fullmatch(r"GPU ([0-9A-Fa-f:.]+)", line):
            gpus.append(SmiGpu(found[1], {}))
        elif gpus and line.startswith(" "):
            name, colon, value = line.partition(" : ")
            depth = len(name) - len(name.lstrip())
            above = [*(one for one in above if one[0] < depth), (depth, _key(name))]
            if colon:
                gpus[-1].fields["/".join(key for _, key in above)] = value.strip()
    return driver[1] if driver else None, gpus
