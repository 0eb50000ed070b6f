"""Running a plan to its report, and looking in on it or stopping it from another shell."""

import contextlib
import dataclasses
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from perf_recipes.accept import summary
from perf_recipes.accept.campaign import Campaign
from perf_recipes.accept.cluster import Launcher, find_cluster
from perf_recipes.accept.dispatch import Dispatcher
from perf_recipes.accept.folder import CANCELLED, FORMAT_VERSION, PAGE, REPORT, Folder, Setting, write_json
from perf_recipes.accept.hostlists import compress
from perf_recipes.accept.page import to_html
from perf_recipes.accept.plan_file import AcceptancePlan
from perf_recipes.accept.preview import preview
from perf_recipes.accept.schedulers import scheduler_of
from perf_recipes.errors import ConfigError
from perf_recipes.launch import Site
from perf_recipes.pages import write_page
from perf_recipes.runtime import machine, run_folder


def run(
    launcher: Launcher,
    plan: AcceptancePlan | None,
    out: str | os.PathLike[str],
    site: Site | None = None,
    *,
    rerun: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Run a plan, or resume the one in `out`, and write the report there. The result is the JSON report.

    Args:
        launcher: "slurm", "kubernetes" or "local".
        plan: `None` for the folder's own. Of a plan that has begun, only the soak may change.
        out: On Slurm, a folder that the nodes share.
        site: `None` for the one that the folder began with.
        rerun: Run afresh the jobs that did not pass, and all of a failed node's. The report tells of it.
        say: Is given a line for each step.

    Raises:
        ConfigError: Something is wrong with the arguments. No job has been submitted.
        TrainingError: The scheduler refused a job, or the acceptance was cancelled.
    """
    folder = Folder(out)
    plan, setting = _resumed(folder, launcher, plan, site) if folder.is_started else _new(folder, launcher, plan, site)
    preview(plan, launcher, setting.site)
    with run_folder.locked(folder.path):
        (folder.path / CANCELLED).unlink(missing_ok=True)
        setting = _set_failures_aside(folder, setting) if rerun else setting
        campaign = Campaign(plan)
        write_json(folder.path / REPORT, summary.report_of(campaign, setting))
        folder.save(plan, setting)
        (folder.path / PAGE).unlink(missing_ok=True)
        with contextlib.closing(scheduler_of(launcher, plan.cluster, setting.site, setting.run)) as scheduler:
            dispatcher, rounds, named = Dispatcher(folder, plan, setting, scheduler, say), campaign.rounds(), set[str]()
            with contextlib.suppress(StopIteration):
                jobs = next(rounds)
                while True:
                    jobs = rounds.send(dispatcher.outcomes(jobs))
                    for node in sorted(campaign.failed.keys() - named):
                        named.add(node)
                        say(f"Continuing without {node}. {campaign.failed[node]}")
                    if any(folder.outcome(job.name) is None for job in jobs):
                        write_json(folder.path / REPORT, summary.report_of(campaign, setting))
        report = summary.report_of(campaign, setting, folder.last_ending(), folder.archive())
        write_json(folder.path / REPORT, report)
        write_page(folder.path / PAGE, to_html(folder.report()))
    return folder.report()


def _new(
    folder: Folder, launcher: Launcher, plan: AcceptancePlan | None, site: Site | None
) -> tuple[AcceptancePlan, Setting]:
    if plan is None:
        raise ConfigError(f"{folder.path} contains no acceptance test to resume. Give a plan.", ["--out"])
    if (folder.path / PAGE).exists() or (folder.path / "jobs").exists():
        raise ConfigError(
            f"{folder.path} contains other results, which would be overwritten. Choose another --out.", ["--out"]
        )
    if launcher == "local" and not all(map(machine.installed, ("torch", "megatron"))):
        raise ConfigError("Running here needs torch and Megatron-Core. Install this package with its [train] extra.")
    cluster = plan.cluster
    if launcher == "local" or not cluster.names:
        told = dataclasses.replace(site or Site(), rack_nodes=str(cluster.rack_nodes))
        cluster = find_cluster(launcher, told, gpu=cluster.gpu, nodes=cluster.nodes, ask=True)
    else:  # It refuses a name that the scheduler does not know.
        told = dataclasses.replace(site or Site(), nodes=cluster.names, sbatch=[f"nodelist={compress(cluster.names)}"])
        find_cluster(launcher, told, gpu=cluster.gpu, nodes=cluster.nodes, ask=True)
    return dataclasses.replace(plan, cluster=cluster), Setting(launcher, site or Site())


def _unnamed(plan: AcceptancePlan, like: AcceptancePlan) -> AcceptancePlan:
    """Less the names that were learned when it began, if `like` has none."""
    if like.cluster.names:
        return plan
    return dataclasses.replace(plan, cluster=dataclasses.replace(plan.cluster, names=[], racks={}))


def _resumed(
    folder: Folder, launcher: Launcher, plan: AcceptancePlan | None, site: Site | None
) -> tuple[AcceptancePlan, Setting]:
    own, setting = folder.load()
    if launcher != setting.launcher:
        raise ConfigError(
            f"{folder.path} was started with the {setting.launcher} launcher. Resume with that launcher, or choose "
            "another --out."
        )
    if plan is not None:
        began = _unnamed(own, plan)
        changed = [one.name for one in dataclasses.fields(plan) if getattr(plan, one.name) != getattr(began, one.name)]
        if changed and changed != ["soak"]:
            raise ConfigError(
                f"{folder.path} was started with a different plan ({changed[0]} differs). Omit the plan to resume, or "
                "choose another --out.",
                ["--out"],
            )
        if own.soak and plan.soak not in (None, own.soak):
            raise ConfigError(f"{folder.path} already has a soak test of {own.soak}. Choose another --out.", ["--soak"])
        own = dataclasses.replace(own, soak=own.soak or plan.soak)
    return own, dataclasses.replace(setting, site=site or setting.site)


def _set_failures_aside(folder: Folder, setting: Setting) -> Setting:
    """An acceptance that has not ended is only resumed, so that the same command can be given again."""
    report = folder.report() if folder.is_started else None
    if report is None or not report["finished"] or report["result"] == "PASSED":
        return setting
    earlier = {key: report[key] for key in ("result", "ended", "reasons", "failed_nodes")}
    setting = dataclasses.replace(setting, reruns=[*setting.reruns, earlier])
    folder.save(folder.load()[0], setting)
    for job in report["jobs"]:
        if job["needs_rerun"] or set(job["nodes"]) & set(report["failed_nodes"]):  # A repair can change anything.
            folder.set_aside(job["name"])
    return setting


def status(out: str | os.PathLike[str]) -> dict[str, Any]:
    """The verdict so far, and the jobs in flight as their scheduler sees them."""
    folder = Folder(out)
    (plan, setting), report, flying = folder.load(), folder.report(), folder.in_flight()
    with contextlib.closing(scheduler_of(setting.launcher, plan.cluster, setting.site, setting.run)) as scheduler:
        states = scheduler.states({one["name"]: folder.job(name) for name, one in flying.items()}) if flying else {}
    words = {name: state.ending.words if state.ending else state.words for name, state in states.items()}
    jobs = [{**one, "state": words.get(one["name"], "not submitted")} for one in flying.values()]
    return {
        "version": FORMAT_VERSION,
        **{key: report[key] for key in ("result", "finished", "failed_nodes")},
        "cancelled": (folder.path / CANCELLED).exists(),
        "jobs_ended": dict(Counter(job["stage"] for job in report["jobs"])),
        "benchmarks_left": [one["name"] for one in report["benchmarks"] if not one["finished"]],
        "in_flight": [{key: job[key] for key in ("name", "benchmark", "nodes", "state")} for job in jobs],
    }


def cancel(out: str | os.PathLike[str]) -> int:
    """End the jobs in flight and the command that watches them. Returns their number. Finished jobs are kept."""
    folder = Folder(out)
    (plan, setting), count = folder.load(), 0
    (folder.path / CANCELLED).touch()
    with (
        _after_the_watcher(folder),
        contextlib.closing(scheduler_of(setting.launcher, plan.cluster, setting.site, setting.run)) as scheduler,
    ):
        flying = folder.in_flight()
        states = scheduler.states({one["name"]: folder.job(name) for name, one in flying.items()}) if flying else {}
        for name, record in flying.items():
            if not ((state := states.get(record["name"])) and state.ending):
                scheduler.release(record["name"], folder.job(name))
                folder.set_aside(name)
                count += state is not None
    return count


def _after_the_watcher(folder: Folder) -> contextlib.ExitStack:
    """The folder's lock. The command that has it sees the mark within one look at the scheduler, and ends."""
    stack, until = contextlib.ExitStack(), time.monotonic() + 300
    while True:
        try:
            stack.enter_context(run_folder.locked(folder.path))
        except ConfigError:
            if time.monotonic() > until:
                raise
            time.sleep(0.2)
        else:
            return stack
