"""The flags that choose a recipe and change it, in both of the spellings that Megatron-Bridge's runner has had."""

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from perf_recipes.config import GPUS
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import launcher_flags


def boolean(text: str) -> bool:
    """A flag's value, in any of the spellings that Megatron-Bridge takes."""
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower()[0] in "ty1"


def _whole(text: str) -> int:
    if len(text) > 20:
        raise argparse.ArgumentTypeError("is too large: a whole number may have 19 digits at most")
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}") from None


def _whole_or_none(text: str) -> int | None:
    return None if _text_or_none(text) is None else _whole(text)


def _text_or_none(text: str) -> str | None:
    return None if text.lower() in ("none", "null") else text


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.strip("[]").split(",") if name.strip()]


def _wholes(text: str) -> list[int]:
    return [_whole(name) for name in _names(text)]


def _proxy(text: str) -> str | int:
    if text != "local" and not (text.isascii() and text.isdecimal() and _whole(text) > 0):
        raise argparse.ArgumentTypeError(f"must be local or a number of GPUs, not {text!r}")
    return text if text == "local" else int(text)


DATA_KINDS = {"mock": "mock", "text": "text", "indexed": "indexed", "rp2": "indexed", "c4": "indexed"}
"""Each value of `--data`, and the `dataset.kind` that it means."""

_METAVARS: dict[Callable[[str], object], str] = {
    _whole: "N",
    _whole_or_none: "N",
    boolean: "BOOL",
    _names: "A,B",
    _wholes: "N,N",
}


@dataclass(frozen=True, slots=True)
class Flag:
    """A flag that is another way to type one key."""

    names: str
    key: str
    parse: Callable[[str], object] = _whole

    @property
    def dest(self) -> str:
        """Its attribute on the parsed arguments, which is absent unless the flag was given."""
        return next(name for name in self.names.split() if name[1] == "-")[2:].replace("-", "_")


KEY_FLAGS = (
    Flag("-tp --tensor_model_parallel_size", "model.tensor_model_parallel_size"),
    Flag("-pp --pipeline_model_parallel_size", "model.pipeline_model_parallel_size"),
    Flag("-vp --virtual_pipeline_model_parallel_size", "model.virtual_pipeline_model_parallel_size", _whole_or_none),
    Flag("-cp --context_parallel_size", "model.context_parallel_size"),
    Flag("-ep --expert_model_parallel_size", "model.expert_model_parallel_size"),
    Flag("-et --expert_tensor_parallel_size", "model.expert_tensor_parallel_size", _whole_or_none),
    Flag("-mb --micro_batch_size", "train.micro_batch_size"),
    Flag("-gb --global_batch_size", "train.global_batch_size"),
    Flag("-ms --max_steps", "train.train_iters"),
    Flag("-sl --seq_length", "model.seq_length"),
    Flag("--hidden_size", "model.hidden_size"),
    Flag("--num_layers", "model.num_layers"),
    Flag("--num_moe_experts", "model.num_moe_experts"),
    Flag("--vocab_size", "model.vocab_size"),
    Flag("--pipeline_model_parallel_layout", "model.pipeline_model_parallel_layout", _text_or_none),
    Flag("--use_megatron_fsdp", "ddp.use_megatron_fsdp", boolean),
    Flag("--nccl_ub", "ddp.nccl_ub", boolean),
    Flag("--cuda_graph_impl", "model.cuda_graph_impl", str),
    Flag("--cuda_graph_scope", "model.cuda_graph_modules", _names),
    Flag("-rl --recompute_num_layers", "model.recompute_num_layers"),
    Flag("--recompute_modules", "model.recompute_modules", _names),
    Flag("-ol --activation_offload_layers", "model.cpu_offloading_num_layers"),
    Flag("--moe_a2a_overlap", "comm_overlap.overlap_moe_expert_parallel_comm", boolean),
    Flag("--moe_flex_dispatcher_backend", "model.moe_flex_dispatcher_backend", _text_or_none),
    Flag("--index_mapping_dir", "dataset.path_to_cache", str),
    Flag("--tokenizer_type", "tokenizer.tokenizer_type", str),
    Flag("--tokenizer_model", "tokenizer.tokenizer_model", str),
    Flag("--hf-revision --hf_revision", "model.hf_model_revision", str),
    Flag("--lr", "optimizer.lr", float),
    Flag("--min_lr", "optimizer.min_lr", float),
    Flag("--warmup_iters", "scheduler.lr_warmup_iters"),
    Flag("--distributed_timeout_minutes", "dist.distributed_timeout_minutes"),
    Flag("--save_dir -cpd --checkpoint_dir", "checkpoint.save", str),
    Flag("--save_interval -cpi --checkpoint_interval", "checkpoint.save_interval"),
    Flag("--load_dir -cpl --checkpoint_load_path", "checkpoint.load", str),
    Flag("--most_recent_k", "checkpoint.most_recent_k"),
    Flag("--pretrained_checkpoint --megatron_ckpt", "checkpoint.pretrained_checkpoint", str),
    Flag("-wdp --wandb_project_name --wandb_prj_name", "logger.wandb_project", str),
    Flag("-wdj --wandb_experiment_name --wandb_exp_name", "logger.wandb_exp_name", str),
    Flag("-wde --wandb_entity_name", "logger.wandb_entity", str),
    Flag("-wds --wandb_save_dir", "logger.wandb_save_dir", str),
    Flag("-pyp --pytorch_profiler", "profiling.use_pytorch_profiler", boolean),
    Flag("--profiling_start_step", "profiling.profile_step_start"),
    Flag("--profiling_stop_step", "profiling.profile_step_end"),
    Flag("--profiling_ranks", "profiling.profile_ranks", _wholes),
    Flag("-mh --record_memory_history", "profiling.record_memory_history", boolean),
)

# Flags of Megatron-Bridge's runner that nothing here acts on. A command that defines one of them itself takes it.
_UNSUPPORTED = {
    "it belongs to a job launcher, such as `perf-recipes launch`": " ".join(
        [*launcher_flags.WITH_VALUE, *launcher_flags.SWITCHES, *launcher_flags.OTHERS]
    ).replace(",", " "),
    "pods are set up by the flags of `perf-recipes launch trainjob --help`": " ".join(launcher_flags.OF_PODS),
    "runs are compared by `perf-recipes report --baseline`": " ".join(launcher_flags.OF_GOLDEN_RUNS),
    "it is for fine-tuning; pretraining data is given with --data and --dataset_paths": (
        "--dataset_root --dataset_name --packed_sequence"
    ),
    "a command line is no place for a secret; export WANDB_API_KEY, and name a project with -wdp": "-wdk --wandb_key",
    "a command line is no place for a secret; export HF_TOKEN": "-hf --hf_token",
    "it is an option of nsys; give it to `launch` with -en, or start the job under `nsys profile`": " ".join(
        launcher_flags.OF_NSYS
    ),
    "it is for run_script.py, and `show` prints a config": "--save_config_filepath",
    "only the performance recipes are here, with their own optimizer": "--use_recipes --optimizer_type",
}
_MOST_NAMED = 50
_OVERRIDE = re.compile(r"~\w+\.|\+{0,2}(\w+\.[\w.]+|mixed_precision|comm_overlap|env_vars)=")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `resolve` reads. Parse with `parse_args`, which collects the dotted overrides too."""
    parser.allow_abbrev = False
    add = parser.add_argument_group("choosing a recipe").add_argument
    add("--recipe", help="a recipe's name, a saved .yaml config, or file.py:function")
    add(
        "-m",
        "--model_name",
        "--model_family_name",
        metavar="FAMILY",
        help="deepseek, kimi, llama3, llama31, nemotronh, qwen3 or gpt_oss",
    )
    add("-s", "--model_size", metavar="SIZE", help="with -m, takes the full-scale recipe: v3, 8b, 70b, 56b")
    add(
        "-mr",
        "--model_recipe_name",
        "--model",
        metavar="MODEL",
        help="such as deepseek_v3; prefers a recipe for exactly -ng",
    )
    add("-g", "--gpu", help=f"{', '.join(GPUS)}; with --recipe, retargets it")
    add(
        "-c",
        "--compute_dtype",
        metavar="PRECISION",
        help="bf16, fp8_cs, fp8_ds, fp8_mx, fp8_sc or nvfp4; with --recipe, retargets it",
    )
    add("-cv", "--config_variant", metavar="SUFFIX", help="the end of a recipe's name, such as proxy")
    add("--task", choices=["pretrain"], help="recipes are for pretraining")
    add("--domain", choices=["llm"], help="recipes are for language models")

    add = parser.add_argument_group("where it runs").add_argument
    add("-ng", "--num_gpus", type=_whole, metavar="N", help="the world size; without -gb, the batch scales with it")
    add("-gn", "--gpus_per_node", type=_whole, metavar="N", help="default: that of the GPU's usual system")
    add("--proxy", type=_proxy, metavar="local|N", help="shrink the recipe to this machine, or to N of its own GPUs")
    add("--nproc", type=_whole, metavar="N", help="ranks of a local proxy")
    add("--backend", choices=["nvidia", "portable"], help="Transformer Engine's kernels, or PyTorch's")
    add("--quantize", action="store_true", help="train the recipe's FP8 or FP4 on the portable backend too")

    add = parser.add_argument_group("changing it", "Any key can be set too: model.hidden_size=1024").add_argument
    add("--config-file", "--config_file", metavar="FILE.yaml", help="some keys, by section; flags and overrides win")
    add("--mode", choices=["benchmark", "pretrain"], help="pretrain turns a benchmark recipe into one for training")
    for flag in KEY_FLAGS:
        metavar = _METAVARS.get(flag.parse, "VALUE")
        add(*flag.names.split(), type=flag.parse, default=argparse.SUPPRESS, metavar=metavar, help=flag.key)
    add("-cps", "--checkpoint_save", type=boolean, metavar="BOOL", help="save: by default, after the last step")
    add("-en", "--enable_nsys", action="store_true", help="profiling.use_nsys_profiler")
    add("--first_k_dense_replace", type=_whole, metavar="N", help="how many dense layers come before the MoE ones")
    add("--use_tokendrop", type=boolean, metavar="BOOL", help="capacity-limited routing, instead of forced balance")
    add("--deterministic", action="store_true", help="model.deterministic_mode, with the environment that it needs")
    add(
        "--data",
        "--dataset",
        choices=list(DATA_KINDS),
        help="synthetic tokens (the default), UTF-8 text as bytes, or .bin/.idx files",
    )
    add(
        "--dataset_paths",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="text files, or .bin/.idx prefixes, with or without a weight before each",
    )
    add("--c4_root", metavar="DIR", help="the directory of the tokenized C4 shards, for --data c4")
    add("--c4_train_shards", type=_whole, nargs="+", metavar="N", help="which of those shards (default: 6)")
    add("--hf-model", "--hf_model", metavar="ID_OR_FOLDER", help="take the architecture from this model's config.json")
    add("--force", action="store_true", help="continue despite the checks' errors, which become warnings")

    add = parser.add_argument_group("accepted so that launcher commands work unchanged").add_argument
    add("-a", "--account", help="does nothing here")
    add("-p", "--partition", help="does nothing here")
    add("--no-detach", action="store_true", help="does nothing here: training always runs in this process")


class Parser(argparse.ArgumentParser):
    """A parser whose complaints are `ConfigError`s: one sentence, with no usage text."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See --help.")


def is_override(word: str) -> bool:
    """Whether a word is a dotted override, wherever it stands."""
    return bool(_OVERRIDE.match(word))


def parse_args(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse flags, with dotted overrides anywhere among them (`.overrides`), and a bare word as the recipe."""
    known = _option_strings(parser)
    # First, because argparse would read -pyp as -p yp.
    flags = dict.fromkeys(word.partition("=")[0] for word in argv if re.match(r"--?[A-Za-z]", word))
    if unknown := [flag for flag in flags if flag not in known]:
        lines = [_complaint(flag, known) for flag in unknown[:_MOST_NAMED]]
        raise ConfigError("\n".join(lines + ["More flags are unknown."] * (len(unknown) > _MOST_NAMED)), unknown)
    args, rest = parser.parse_known_args([word for word in argv if not is_override(word)])
    args.overrides = [word for word in argv if is_override(word)]
    for word in rest:
        if "=" in word:
            args.overrides.append(word)
        elif word != "--":
            if getattr(args, "recipe", "") is not None or args.model_name or args.model_recipe_name:
                raise ConfigError(f"{word} is neither a flag nor an override. Write an override as SECTION.KEY=VALUE.")
            args.recipe = word
    return args


def _option_strings(parser: argparse.ArgumentParser) -> set[str]:
    """Those of the parser and of its subcommands."""
    strings: set[str] = set()
    for action in parser._actions:
        strings.update(action.option_strings)
        choices: Any = action.choices
        for subparser in choices.values() if isinstance(choices, dict) else ():
            if isinstance(subparser, argparse.ArgumentParser):
                strings |= _option_strings(subparser)
    return strings


def _complaint(flag: str, known: set[str]) -> str:
    for reason, flags in _UNSUPPORTED.items():
        if flag in flags.split():
            return f"{flag} is not supported: {reason}. Remove the flag."
    completions = sorted(name for name in known if name.startswith(flag))
    nearest = completions or difflib.get_close_matches(flag, known, n=1, cutoff=0.7)
    return f"Unknown flag {flag}. " + (f"Did you mean {nearest[0]}?" if nearest else "See --help.")
