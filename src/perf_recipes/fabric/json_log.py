"""nccl-tests' `-J` output. Its `env` may hold secrets, so it is never read or quoted."""

import json
from typing import Any

from perf_recipes.errors import ConfigError
from perf_recipes.fabric.runs import Device, Row, Run, Timing


def read_json(text: str, source: str) -> list[Run]:
    """One run for each object. JSON that stops short is a run that was cut off."""
    runs, decoder = list[Run](), json.JSONDecoder(strict=False)
    while text := text.lstrip():
        try:
            value, end = decoder.raw_decode(text)
        except ValueError:
            return [*runs, Run(source)]
        except RecursionError:
            raise ConfigError(
                f"{source} is nested too deeply to be nccl-tests output. Give the file that -J wrote."
            ) from None
        try:
            runs.append(_run(value, source))
        except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError) as error:
            what = f"the key {error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
            raise ConfigError(
                f"{source} is JSON, but not nccl-tests output: {what}. Give the file that -J wrote."
            ) from None
        text = text[end:]
    return runs


def _run(value: dict[str, Any], source: str) -> Run:
    run = Run(source)
    program = str(value["args"][0] if value.get("args") else "").rpartition("/")[2]
    if "_perf" in program:
        run.collective, run.named = program.partition("_perf")[0], "log"
    results = value.get("results", []) if run.collective else value["results"]
    run.rows = [row for row in map(_row, results) if row.halves]
    for device in value.get("config", {}).get("devices", []):
        host, name = str(device["hostname"]), str(device.get("device_info", ""))
        process, bus = str(device.get("pid", "")), str(device.get("device_hex", ""))
        run.devices.append(Device(int(device["rank"]), int(device.get("group", 0)), host, name, process, bus))
    if bounds := value.get("out_of_bounds"):
        run.out_of_bounds = int(bounds["count"]) or int(bounds.get("okay") in (False, "false"))
    if average := value.get("average_bus_bandwidth") or value.get("average_bus_bandwidith"):  # so spelt before 2.17.9
        run.avg_busbw = float(average["bandwidith" if "bandwidith" in average else "bandwidth"])
        run.below_own_limit, run.ended = average.get("okay") in (False, "false"), True
    run.error = next((str(error).strip()[:300] for error in value.get("errors") or [] if str(error).strip()), None)
    return run


def _row(result: dict[str, Any]) -> Row:
    halves = tuple(
        Timing(
            float(half["cpu_time" if "cpu_time" in half else "time"]),
            float(half["alg_bw"]),
            float(half["bus_bw"]),
            None if half.get("nwrong") is None else float(half["nwrong"]),
        )
        for half in (result.get("out_of_place"), result.get("in_place"))
        if half
    )
    size, count, root = int(result["size"]), int(result["count"]), int(result.get("root", -1))
    return Row(size, count, str(result["type"]), result.get("redop"), root, halves)
