"""The stages of resolving: select a recipe, apply flags, apply overrides, and derive the rest."""

import argparse
import copy
import functools
import os
from collections.abc import Mapping, Sequence

from perf_recipes import catalog
from perf_recipes.config import ConfigContainer
from perf_recipes.config.idioms import split_blend
from perf_recipes.config.storage import partial_settings
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import features, pretrain, recipe_file, retarget, saving, shape, tokens, training
from perf_recipes.resolve.conflicts import settle_conflicts
from perf_recipes.resolve.environment import derive_environment
from perf_recipes.resolve.flags import DATA_KINDS, KEY_FLAGS, Parser, add_flags, parse_args
from perf_recipes.resolve.overrides import apply_overrides
from perf_recipes.resolve.resolution import Adaptation, Resolution, begin_stage
from perf_recipes.tuning import precision_of

_A_CONFIG = "<config>"
_MAX_LOCAL_RANKS = 8  # The largest node. A larger -ng was meant for the cluster, and would start that many processes.


Subject = ConfigContainer | Resolution | str | Sequence[str | ConfigContainer] | argparse.Namespace
"""What can be resolved: a config, a recipe's name, or a command line, in which a config can stand for the recipe."""


def resolve(args: Subject, *, world_size: int | None = None, environ: Mapping[str, str] | None = None) -> Resolution:
    """Resolve a config, or a command line such as `["llama3_8b_pretrain_8gpu_gb300_bf16", "-tp", "2"]`.

    The argument is left alone. Input that cannot be read raises `ConfigError`. Whether the result can run is for
    `perf_recipes.check` to say.

    Args:
        args: A config, a recipe's name, the words of a command line, or what `parse_args` made of them. Among the
            words, a config can stand for the recipe.
        world_size: The ranks that were started, if any were; a local proxy takes it in place of `--nproc`.
        environ: The exported variables; by default this process's.
    """
    return derive(as_typed(args), world_size=world_size, environ=environ)


def as_typed(subject: Subject) -> Resolution:
    """A new resolution with all that the user set, and nothing yet derived."""
    if isinstance(subject, ConfigContainer):
        return begin_stage(subject)
    if isinstance(subject, Resolution):
        return _before_deriving(subject)
    if not isinstance(subject, argparse.Namespace):
        parser = Parser(add_help=False)
        add_flags(parser)
        subject = parse_command_line(parser, subject)
    return apply_overrides(apply_flags(select_recipe(subject), subject), subject.overrides)


def resolved(subject: Subject) -> Resolution:
    """What every function that takes a config or a resolution starts from. A resolution is derived anew if edited."""
    if not isinstance(subject, Resolution):
        return resolve(subject)
    if subject._before_deriving and subject.config._edits():
        return resolve(subject, **subject._before_deriving[1])
    return subject


def _before_deriving(resolution: Resolution) -> Resolution:
    if resolution._before_deriving is None:
        return copy.deepcopy(resolution)
    again = copy.deepcopy(resolution._before_deriving[0])
    again.force = resolution.force
    for key, edit in resolution.config._edits().items():
        again.config._store(key, copy.deepcopy(resolution.config.get(key)), is_users=True, follows=edit.follows)
    return begin_stage(again)


def parse_command_line(parser: argparse.ArgumentParser, subject: object) -> argparse.Namespace:
    """`parse_args`, for a recipe's name or for words among which a config stands for the recipe."""
    words = [subject] if isinstance(subject, str | os.PathLike) else subject
    if not isinstance(words, Sequence):
        fix = "Call the recipe function first." if callable(subject) else "Give a config, or a command line as a list."
        raise ConfigError(f"A {type(subject).__name__} cannot be resolved. {fix}")
    configs = [word for word in words if isinstance(word, ConfigContainer)]
    args = parse_args(parser, [_A_CONFIG if isinstance(word, ConfigContainer) else str(word) for word in words])
    if configs and (configs[1:] or args.recipe != _A_CONFIG):
        raise ConfigError("A config can stand only for the recipe, and only once. Put it first.", ["--recipe"])
    args.config = configs[0] if configs else None
    return args


def select_recipe(args: argparse.Namespace) -> Resolution:
    """Load the recipe that the flags name. `-g` and `-c` retarget one that is named outright."""
    gpu = args.gpu and catalog.gpu_name(args.gpu)
    precision = args.compute_dtype and catalog.precision_name(args.compute_dtype)
    names_model = args.model_name or args.model_size or args.model_recipe_name or args.config_variant
    if args.recipe is None and (names_model or not args.hf_model):
        return Resolution(catalog.load_recipe(_recipe_for_model(args, gpu, precision or "bf16")))
    if names_model:
        raise ConfigError(f"{args.recipe} and -m, -s, -mr or -cv both choose a recipe. Keep one.", ["--recipe", "-m"])
    if config := getattr(args, "config", None):
        resolution = begin_stage(config)
    elif args.recipe is None:
        from perf_recipes.resolve.hf_recipe import suitable_recipe

        gpu, precision = gpu or "h100", precision or "bf16"
        name = suitable_recipe(args.hf_model, getattr(args, "hf_revision", None), gpu, precision, args.num_gpus)
        resolution = Resolution(catalog.load_recipe(name))
        resolution.notes.append(f"No recipe was named, so {args.hf_model} takes the tuning of {name}.")
    else:
        resolution = Resolution(catalog.load_recipe(args.recipe))
        recipe_file.remember(resolution, _follow_alone)
    if gpu and gpu != resolution.config.target.gpu:
        resolution.set_typed("target.gpu", gpu, "-g")
    if precision and precision != precision_of(resolution.config):
        retarget.change_precision(resolution, precision, f"follows -c {precision.replace('fp8', 'fp8_')}")
    resolution.mark()
    return resolution


def _recipe_for_model(args: argparse.Namespace, gpu: str | None, precision: str) -> str:
    if not (args.model_name or args.model_recipe_name):
        raise ConfigError("No recipe was chosen. Give --recipe NAME, or flags like -m deepseek -s v3 -g gb300.", ["-m"])
    model = catalog.model_name(args.model_name, args.model_size, args.model_recipe_name)
    if gpu is None:
        offered = sorted({recipe.gpu for recipe in catalog.list_recipes() if recipe.model == model})
        example = catalog.nearest_recipes(model)[0]
        raise ConfigError(
            f"No GPU was chosen. Give -g with one of {', '.join(offered)}, or name a recipe such as {example}.", ["-g"]
        )
    variant = None if args.config_variant in ("v1", "v2", "none") else args.config_variant
    return catalog.find_recipe(model, gpu, precision, variant, args.num_gpus if args.model_recipe_name else None)


def apply_flags(resolution: Resolution | ConfigContainer, args: argparse.Namespace) -> Resolution:
    """Set what the flags say. What follows from them is left to `derive`, as it is for overrides."""
    resolution = begin_stage(resolution)
    if path := getattr(args, "config_file", None):
        _apply_file(resolution, path)
    for flag in KEY_FLAGS:
        if hasattr(args, flag.dest):
            resolution.set_typed(flag.key, getattr(args, flag.dest), flag.names.split()[0])
    paths, weights = split_blend(args.dataset_paths, "--dataset_paths") if args.dataset_paths else (None, None)
    for name, key, value in (
        ("-ng", "target.num_gpus", args.num_gpus),
        ("--nproc", "target.num_gpus", args.nproc),
        ("-gn", "target.gpus_per_node", args.gpus_per_node),
        ("--proxy", "target.proxy", "cluster" if isinstance(args.proxy, int) else args.proxy),
        ("--proxy", "target.num_gpus", args.proxy if isinstance(args.proxy, int) else None),
        ("--backend", "target.backend", args.backend),
        ("--quantize", "target.quantize", getattr(args, "quantize", False) or None),
        ("--mode", "target.mode", args.mode),
        ("-en", "profiling.use_nsys_profiler", args.enable_nsys or None),
        ("--data", "dataset.kind", DATA_KINDS.get(args.data)),
        ("--c4_root", "dataset.paths", _c4_shards(args)),
        ("--dataset_paths", "dataset.paths", paths),
        ("--dataset_paths", "dataset.weights", weights),
        ("--deterministic", "model.deterministic_mode", args.deterministic or None),
    ):
        if value is not None:
            resolution.set_typed(key, value, name)
    if args.proxy == "local" and args.nproc is None and args.num_gpus is not None and args.num_gpus > _MAX_LOCAL_RANKS:
        raise ConfigError(
            f"--proxy local runs on this machine, but -ng asks for {args.num_gpus} GPUs. Give --nproc instead of -ng.",
            ["target.num_gpus", "target.proxy"],
        )
    if args.use_tokendrop is not None:
        capacity = 1.0 if args.use_tokendrop else None
        resolution.set_typed("model.moe_expert_capacity_factor", capacity, "--use_tokendrop")
        resolution.adapt("model.moe_pad_expert_input_to_capacity", args.use_tokendrop, "follows --use_tokendrop")
        resolution.adapt("model.moe_router_force_load_balancing", not args.use_tokendrop, "follows --use_tokendrop")
    if args.checkpoint_save is False:
        for key in ("checkpoint.save_interval", "checkpoint.save"):
            resolution.set_typed(key, None, "-cps")
    resolution.saving = bool(args.checkpoint_save)
    resolution.dense_layers = args.first_k_dense_replace
    resolution.hf_model, resolution.force = args.hf_model, args.force
    resolution.mark()
    return resolution


def _apply_file(resolution: Resolution, path: str) -> None:
    """Its values are typed, but a flag or an override replaces them."""
    spellings = resolution._spellings
    for key, value in partial_settings(path):
        resolution._spellings = dict(spellings)
        resolution.set_typed(key, value)
        for home in resolution._spellings.keys() - spellings.keys():
            resolution.typed[home] += f" in {path}"
    resolution._spellings = spellings


def _c4_shards(args: argparse.Namespace) -> list[str] | None:
    """The prefixes of the C4 shards, under the names that MLPerf's tokenized copy gives them."""
    if args.data == "c4" and args.c4_root:
        return [f"{args.c4_root.rstrip('/')}/c4-train.en_{n}_text_document" for n in args.c4_train_shards or [6]]
    if args.c4_root or args.c4_train_shards or (args.data == "c4" and not args.dataset_paths):
        raise ConfigError("C4 needs both --data c4 and --c4_root DIR. Give the two together.", ["--data", "--c4_root"])
    return None


def derive(
    resolution: Resolution | ConfigContainer, *, world_size: int | None = None, environ: Mapping[str, str] | None = None
) -> Resolution:
    """Make everything inherited follow what was typed. The arguments are those of `resolve`."""
    resolution = begin_stage(resolution)
    resolution._before_deriving = None
    resolution._before_deriving = copy.deepcopy(resolution), {"world_size": world_size, "environ": environ}
    recipe_file.give_way(resolution, functools.partial(_follow_alone, world_size=world_size))
    _follow(resolution, world_size, os.environ if environ is None else environ)
    if resolution._adapted:
        resolution._implied = _implied_by(resolution.original.target.recipe)
    resolution.config._inherit_all(resolved=True)
    resolution.mark()
    return resolution


@functools.cache
def _implied_by(recipe: str | None) -> list[Adaptation]:
    """What resolving does to a catalogue recipe that nobody has touched.

    A recipe keeps NVIDIA's value for a key such as `tp_comm_overlap`, which counts only under another layout.
    """
    if recipe is None or not catalog.has_recipe(recipe):
        return []
    return _follow_alone(Resolution(catalog.load_recipe(recipe))).adapted


def _follow_alone(resolution: Resolution, world_size: int | None = None) -> Resolution:
    """Follow, with no variable exported."""
    _follow(resolution, world_size, {})
    return resolution


def _follow(resolution: Resolution, world_size: int | None, environ: Mapping[str, str]) -> None:
    if resolution.hf_model:
        from perf_recipes.resolve.hf_model import take_architecture

        take_architecture(resolution, resolution.hf_model)
    features.follow_data(resolution)
    if pretrain.becomes_pretraining(resolution):
        pretrain.leave_benchmark(resolution)
    tokens.follow_tokenizer(resolution)
    if resolution.is_typed("target.proxy") and resolution.config.target.proxy == "local":
        _shrink(resolution, world_size)
    elif resolution.is_typed("target.proxy") and resolution.config.target.proxy == "cluster":
        from perf_recipes.resolve.cluster_proxy import shrink_to_cluster

        shrink_to_cluster(resolution)
    tokens.follow_sequence(resolution)
    shape.follow_depth(resolution)
    shape.follow_parallelism(resolution)
    retarget.follow_gpu(resolution)
    features.follow_typed_features(resolution)
    settle_conflicts(resolution)
    training.follow_gpu_count(resolution)
    training.follow_schedule(resolution)
    training.follow_intervals(resolution)
    saving.follow_saving(resolution)
    derive_environment(resolution, environ)


def derive_again(resolution: Resolution, changes: Mapping[str, object]) -> Resolution | None:
    """What `derive` would have given had `changes` been typed last; None if it has not run."""
    if resolution._before_deriving is None:
        return None
    inputs, arguments = resolution._before_deriving
    again = copy.deepcopy(inputs)
    for key, value in changes.items():
        again._spellings.pop(key, None)
        again.set_typed(key, value)
    again.mark()
    return derive(again, **arguments)


def _shrink(resolution: Resolution, world_size: int | None) -> None:
    from perf_recipes.resolve.proxy import shrink_to_local

    target, why = resolution.config.target, "a local proxy runs on this machine"
    resolution.adapt("target.num_gpus", world_size or 1, why)
    resolution.adapt("target.gpus_per_node", target.num_gpus, why)
    resolution.adapt("target.backend", "portable", why)
    shrink_to_local(resolution, target.num_gpus)
