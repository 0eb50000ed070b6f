"""The flags of Megatron-Bridge's launcher. Its `run_script.py` accepts them too, and so its users' lines hold them."""

import argparse
from typing import Any

WITH_VALUE = [
    *("-t,--time_limit", "-i,--container_image", "-l,--log_dir", "-nh,--nemo_home", "-cm,--custom_mounts"),
    *("-ce,--custom_env_vars", "-E,--env", "-cs,--custom_srun_args", "--additional_slurm_params", "--nodelist"),
    *("--gres", "--packager", "--enable_pct_binding", "--max_retries", "--preempt_time", "-vb,--enable_vboost"),
    *("-lgc,--lock_gpu_freq", "-lmc,--peak_mem_clk", "--csp", "--kubeflow_namespace", "--kubeflow_image_pull_secrets"),
]
SWITCHES = ["--offline", "--dump_env"]
OTHERS = {"--detach": "?", "-cb,--custom_bash_cmds": "*"}
OF_NSYS = {"--nsys_trace": None, "--nsys_extra_args": None, "--profiling_gpu_metrics": 0, "--export_nsys_sqlite": 0}
OF_PODS = [
    *(f"--kubeflow_workdir_{name}" for name in ("pvc", "pvc_path", "local_path")),
    *(f"--kubeflow_{name}_json" for name in ("volumes", "volume_mounts", "tolerations", "affinity", "env_list")),
    *(f"--kubeflow_extra_resource_{name}_json" for name in ("requests", "limits")),
    *(f"--kubeflow_{name}_json" for name in ("pod_spec_overrides", "pod_annotations", "container_kwargs", "labels")),
]
OF_GOLDEN_RUNS: dict[str, int | None] = {
    **dict.fromkeys(("--is_long_convergence_run", "--retry_on_testing_failure"), 0),
    **dict.fromkeys(f"--{name}_threshold" for name in ("timing", "memory", "correlation", "outlier")),
    **dict.fromkeys(f"--{name}_loss_tolerance" for name in ("high", "medium", "low", "final")),
    **dict.fromkeys(("--golden_values_path", "--max_outlier_ratio", "--eval_time_start_step", "--eval_time_end_step")),
    **dict.fromkeys(("--skip_first_percent_time", "--skip_first_percent_loss")),
}


class _PassedOver(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.launcher_flags = [*getattr(namespace, self.dest, ()), option_string]


def accept_launcher_flags(parser: argparse.ArgumentParser) -> None:
    """Add those that the parser lacks. `launcher_note` then names the ones that were given."""
    counts: dict[str, Any] = dict.fromkeys([*WITH_VALUE, *OF_PODS]) | dict.fromkeys(SWITCHES, 0)
    for names, count in (counts | OTHERS | OF_NSYS | OF_GOLDEN_RUNS).items():
        if not parser._option_string_actions.keys() & (flags := names.split(",")):
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            parser.add_argument(*flags, action=_PassedOver, nargs=count, dest="launcher_flags", **hidden)


def launcher_note(args: argparse.Namespace) -> list[str]:
    """One note, or none. It repeats no value, since one may be a secret."""
    given = [flag for flag, value in (("--account", args.account), ("--partition", args.partition)) if value]
    if not (given := list(dict.fromkeys([*given, *getattr(args, "launcher_flags", ())]))):
        return []
    return [f"These flags belong to a launcher, such as `perf-recipes launch`, and do nothing here: {' '.join(given)}"]
