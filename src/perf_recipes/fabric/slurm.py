"""The nccl-tests sweep as a Slurm script."""

from perf_recipes.errors import ConfigError
from perf_recipes.fabric.sweep import IMAGE, Sweep, at_site, environment, network_for, nodes_in_rack, rank_command
from perf_recipes.launch import durations
from perf_recipes.launch.mounts import parse_mounts
from perf_recipes.launch.sbatch import container_options, header, image_lines, long_option, option_word, segment_of
from perf_recipes.launch.shell import quote, wrapped
from perf_recipes.launch.site import Site
from perf_recipes.launch.staging import arch_of

# As in CoreWeave's own scripts for its image: PMIx's shared store fails in a container, and HCOLL is not under test.
_MPI = {"PMIX_MCA_gds": "^ds12", "OMPI_MCA_coll_hcoll_enable": "0"}
_PAIRS = """\
# Every pair of nodes, as a round-robin: in each round a node has one partner, and the pairs run side by side.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
(( ${#nodes[@]} % 2 )) && nodes+=("")
last=$(( ${#nodes[@]} - 1 ))
folder="$SLURM_JOB_NAME-$SLURM_JOB_ID"
mkdir -p -- "$folder" || exit
for (( round = 0; round < last; round++ )); do
  running=()
  for (( seat = 0; seat <= last / 2; seat++ )); do
    a=${nodes[(round + seat) % last]}
    b=${nodes[seat ? (round + last - seat) % last : last]}
    [[ $b ]] || continue
    sweep --nodes=2 --ntasks=RANKS --nodelist="$a,$b" --time=10 > "$folder/$a+$b.log" 2>&1 &
    running+=($!)
  done
  for pid in "${running[@]}"; do wait "$pid" || status=$?; done
done
echo "Now run: perf-recipes fabric check $folder"
exit "${status:-0}"
"""


def slurm_script(sweep: Sweep, site: Site | None = None, *, pairs: bool = False) -> str:
    """One task for each GPU, on all nodes together or, with `pairs`, on every two of them."""
    sweep = at_site(sweep, site := site or Site())
    network, (nodes, gpus) = network_for(sweep, site, kubernetes=False), sweep.shape
    if pairs and nodes < 3:
        raise ConfigError(
            "--pairs requires at least three nodes to tell which node is at fault. Raise --nodes.", ["--pairs"]
        )
    usual = 600 * len(sweep.collectives) * (nodes if pairs else 3)
    blocks = [size for size in range(2, nodes_in_rack(sweep, site) + 1) if nodes % size == 0]
    lines = header(
        site,
        name=site.name or f"nccl-tests-{sweep.gpu}",
        nodes=nodes,
        tasks_per_node=gpus,
        gpus_per_node=gpus,
        seconds=durations.seconds(site.time, "--time") if site.time else usual,
        segment=segment_of(site, max(blocks, default=None)),
    )
    values = _MPI | environment(sweep, site, network)
    options = {"mpi": "pmix", "kill-on-bad-exit": "1"} | dict(long_option(text, "--srun") for text in site.srun)
    srun = ["srun", *(option_word(key, value) for key, value in options.items())]
    if not site.no_container:
        lines += ["", *image_lines(site.image or IMAGE, site, arch_of(site, sweep.gpu))]
        srun += [*container_options(parse_mounts([*network.mounts, *site.mounts]), values), "--no-container-remap-root"]
    lines += ["", *(f"export {name}={quote(value)}" for name, value in values.items())]
    lines += ["", "sweep() {", "  local status=0"]
    for collective in sweep.collectives:
        words = [*srun, '"$@"', *map(quote, rank_command(sweep, collective, site, network))]
        lines.append(f"  {wrapped(words, '    ')} || status=$?")
    lines += ['  return "$status"', "}", ""]
    whole = f"# Judge the log with: perf-recipes fabric check --gpu {sweep.gpu} LOG\nsweep\n"
    return "\n".join([*lines, _PAIRS.replace("RANKS", str(2 * gpus)) if pairs else whole])
