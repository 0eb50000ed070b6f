"""Tuning by trials: the options, the loop against simulated clusters, the record, and the nodes' agreement."""

import itertools
import json
import math
import random
import socket
import statistics
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tuning as simulation

from perf_recipes import ConfigError, TrainingError, load_config
from perf_recipes.checks import check
from perf_recipes.cli import main
from perf_recipes.config import parameter_count
from perf_recipes.plan import load_tuning
from perf_recipes.plan.trials import switches
from perf_recipes.plan.trials.loop import Limits, Loop, steps_of
from perf_recipes.plan.trials.nodes import Node, Order
from perf_recipes.plan.trials.options import Options
from perf_recipes.plan.trials.record import Trial, Tuning
from perf_recipes.plan.trials.running import outcome_of, trial_words
from perf_recipes.plan.trials.session import Budget, conduct
from perf_recipes.plan.trials.surrogate import Outcome, Surrogate
from perf_recipes.plan.trials.text import tuning_text
from perf_recipes.resolve import resolve

DENSE = "llama3_8b_pretrain_8gpu_h100_bf16 -cp 1 -pp 1"
PROXY = "llama3_8b_pretrain_8gpu_gb300_bf16 --proxy local --nproc 2 -pp 1 -ms 700 --save_dir /kept"
OUT_OF_MEMORY = Outcome(out_of_memory=True)


def options_of(line):
    return Options(resolve(line.split(), environ={}))


@pytest.fixture(scope="module")
def dense():
    options = options_of(DENSE)
    return options, options.gather()


class Cluster:
    """Each trial takes 100 s to start, on a clock of its own. `ending` gives its outcome, or None for a hang."""

    def __init__(self, dense, ending=lambda option, count: Outcome(option.step_s), **limits):
        (options, pool), self.ending, self.now, self.allowed = dense, ending, 0.0, []
        self.option_of = lambda runnable: next(one for one, its in options._runnables.items() if its is runnable)
        self.tuning = Tuning("it", "", "", 1)
        Loop(pool, options.runnable, self.run, self.tuning, Limits(**limits), clock=lambda: self.now).tune()
        self.trials = self.tuning.trials

    def run(self, runnable, seconds):
        self.allowed.append(seconds)
        outcome = self.ending(self.option_of(runnable), len(self.allowed))
        needed = math.inf if outcome is None else 100 + steps_of(runnable) * (outcome.step_s or 0)
        self.now += min(needed, seconds)
        return str(len(self.allowed)), outcome if needed <= seconds else Outcome(error="It had not ended.")


def test_the_options_vary_the_switches_and_keep_the_model_the_batch_the_precision_and_what_was_typed():
    line = "qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx -tp 1 -cp 1 -pp 1 -ep 8 -mb 2 --recompute_modules layernorm"
    options, given = options_of(line), resolve(line.split(), environ={})
    kinds = {
        tuple(one.traits[name] for name in ("dispatcher", "graphs", "EP overlap")): one for one in options.gather()
    }
    configs = {kind: runnable for kind, one in kinds.items() if (runnable := options.runnable(one))}
    dispatchers, graphs, overlaps = map(set, zip(*configs, strict=True))
    assert ({"hybridep", "ncclep"} <= dispatchers, "deepep" in dispatchers, len(graphs) > 1) == (True, False, True)
    assert overlaps == {"on", "off"}
    for runnable in configs.values():
        again = resolve([*line.split(), *runnable.overrides], environ={})
        assert again.config == runnable.config and check(again, ask_megatron=False).ok
        assert all(again.config.get(key) == given.config.get(key) for key in (*given.typed, "train.global_batch_size"))
        assert again.config.mixed_precision == given.config.mixed_precision
        assert parameter_count(again.config) == parameter_count(given.config)
    typed = resolve([*line.split(), "model.moe_flex_dispatcher_backend=hybridep", "model.cuda_graph_impl=none"])
    assert (switches.dispatchers(typed), switches.graphs(typed)) == ([{}], [{}])


def test_a_recipe_whose_layout_does_not_suit_its_gpus_is_tuned_without_a_trial_of_its_own():
    options = options_of("llama3_70b_pretrain_64gpu_gb200_fp8mx -ng 44 -tp 2 -cp 1 -mb 1")
    assert (options.own, check(options.first).ok) == (None, True)


@pytest.mark.sweep
def test_ten_trials_come_near_the_best_of_a_full_sweep_of_simulated_clusters():
    rows = [row for row in simulation.cases(DENSE, 10) if not row["rough"]]
    assert all(row["trials"] <= 10 and row["regret"] > -1e-9 for row in rows)
    assert sum(row["regret"] <= 0.02 for row in rows) >= 9


def test_it_learns_a_cost_from_one_layout_and_applies_it_to_others(dense):
    options, pool = dense
    clusters = simulation.Clusters("slow links", 1, options.hardware)
    clusters.constants = simulation.fitted()["constants"] | {"nvlink": 0.35}
    true = {
        one: clusters.seconds(simulation.ModelSpec(its.config))[0]
        for one in pool[:25]
        if (its := options.runnable(one))
    }
    by_size = {one.traits["TP"]: one for one in reversed(true)}
    (model := Surrogate(pool)).learn([(one, Outcome(true[one])) for one in by_size.values()])
    unseen = [one for one in true if one not in by_size.values()]
    scale = statistics.geometric_mean(true[one] / one.step_s for one in by_size.values())
    errors = [
        statistics.fmean(abs(guess(one) / true[one] - 1) for one in unseen)
        for guess in (model.step_s, lambda one: scale * one.step_s)
    ]
    assert errors[0] < errors[1] / 2


def test_running_out_of_memory_and_a_measured_peak_teach_which_layouts_fit(dense):
    pool, model = dense[1], Surrogate(dense[1])
    lighter, heavier = sorted((one for one in pool if one.memory.fits), key=lambda one: one.memory.peak_used_gib)[-2:]
    before = model.chance(heavier)
    model.learn([(lighter, OUT_OF_MEMORY)])
    assert model.chance(heavier) < 0.25 < 0.5 < before
    lightest = min(pool, key=lambda one: one.memory.peak_used_gib)
    model.learn([(lightest, Outcome(1.0, 0.85 * lightest.memory.peak_allocated_gib))])
    assert model.chance(heavier) > 0.99 > before


def test_it_goes_on_past_a_hang_and_a_setting_that_always_fails(dense):
    def ending(option, count):
        return (
            None
            if count == 2
            else Outcome(error="no")
            if option.traits["graphs"] != dense[1][0].traits["graphs"]
            else Outcome(option.step_s)
        )

    cluster = Cluster(dense, ending, trials=8)
    assert (cluster.tuning.result, cluster.trials[1].error) == ("PASSED", "It had not ended.")
    assert cluster.allowed[1] < 4 * cluster.trials[0].seconds
    assert sum(trial.error == "no" for trial in cluster.trials) <= 2


@pytest.mark.parametrize("seconds", [150, 700, 1500, 4000])
def test_it_stays_within_its_time_and_keeps_some_for_the_repeats(dense, seconds):
    cluster = Cluster(dense, lambda option, count: Outcome(option.step_s * (1 + count % 3 / 100)), deadline=seconds)
    assert cluster.now <= seconds
    assert (cluster.tuning.result == "PASSED") == (seconds >= 1500)


@pytest.mark.parametrize(("failure", "runs"), [(OUT_OF_MEMORY, 1), (Outcome(error="no"), 2)])
def test_if_the_recipe_fails_there_is_a_winner_and_no_gain(dense, failure, runs):
    cluster = Cluster(dense, lambda option, _: Outcome(option.step_s) if option.changes else failure, trials=3)
    found = cluster.tuning.to_json()
    assert (found["result"], found["gain"], bool(found["overrides"])) == ("PASSED", None, True)
    assert sum(not trial.option for trial in cluster.trials) == runs
    assert "the recipe itself failed" in tuning_text(cluster.tuning)


def test_it_gives_up_when_nothing_runs(dense):
    cluster = Cluster(dense, lambda *_: Outcome(error="The data is missing."))
    assert (cluster.tuning.result, len(cluster.trials)) == ("FAILED", 4)


def test_a_lucky_trial_is_no_gain_and_a_finalist_that_fails_gives_way(dense):
    lucky = Cluster(dense, lambda option, count: Outcome(5.0 if count == 2 else 10 + count % 2 / 5), trials=2).tuning
    found = lucky.to_json()
    assert (lucky.finalist, found["beyond_noise"], found["gain"] < 0.03) == (lucky.trials[1].option, False, True)
    assert "The gain is" not in tuning_text(lucky)
    frail = Cluster(
        dense, lambda option, count: {2: Outcome(5.0), 3: OUT_OF_MEMORY}.get(count, Outcome(10.0)), trials=2
    )
    assert (frail.tuning.result, frail.tuning.to_json()["overrides"]) == ("PASSED", [])


def test_the_intervals_hold_the_truth_19_times_in_20():
    draw, gains, steps = random.Random(0), [], []
    for _ in range(1000):
        runs = [("", 1.2), ("a", 0.5), *[("a", 1), ("", 1.2)] * 2, ("a", 1)]
        trials = [
            Trial(name, "", [], [], "", 1, index > 1, 1, 1, true * math.exp(draw.gauss(0, 0.02)), None, False, "")
            for index, (name, true) in enumerate(runs)
        ]
        found = Tuning("", "", "", 1, finalist="a", trials=trials).comparison
        gains.append(abs(found.gain - 0.2) <= found.gain_noise)
        steps.append(abs(math.exp(draw.gauss(0, 0.02)) - found.step_s) <= found.step_noise_s)
    assert [statistics.fmean(gains), statistics.fmean(steps)] == pytest.approx([0.95, 0.95], abs=0.02)


def test_a_killed_tuning_keeps_its_results_and_goes_on_and_its_winner_is_the_users_run(tmp_path, capsys):
    options, ran, count = options_of(PROXY), [], itertools.count(1)

    def run(runnable, folder, seconds):
        folder.mkdir(parents=True)
        if (number := next(count)) == 3:
            raise KeyboardInterrupt
        ran.append(runnable)
        return Outcome(0.1 + number % 2 / 1000 if runnable.overrides else 0.2)

    def tuned(options=options):
        return conduct(options, tmp_path, Budget(1e6, trials=3), run, print, 0)

    with pytest.raises(KeyboardInterrupt):
        tuned()
    assert (main(["tune", "report", str(tmp_path)]), "or was killed" in capsys.readouterr().out) == (1, True)
    assert load_config(tmp_path / "winner.yaml") == ran[1].config
    spent, found = load_tuning(tmp_path).spent_gpu_hours, tuned()
    assert [(one.job, one.is_repeat) for one in found.trials] == [(1, False)] * 2 + [(2, False)] + [(2, True)] * 6
    assert (len({one.run for one in found.trials}), found.spent_gpu_hours > spent > 0) == (9, True)
    assert len(tuned().trials) == 9
    capsys.readouterr()
    assert main(["tune", "report", str(tmp_path), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["gain"], printed["beyond_noise"]) == (pytest.approx(1, abs=0.03), True)
    winner = resolve([printed["recipe"]], environ={}).config
    assert winner == resolve([*PROXY.split(), *printed["overrides"]], environ={}).config
    assert (winner.train.train_iters, winner.checkpoint.save) == (700, "/kept")
    trial = resolve([printed["recipe"], *trial_words(ran[-1])], environ={}).config
    assert (trial.train.train_iters, trial.checkpoint.save, trial.checkpoint.save_interval) == (15, None, None)
    with pytest.raises(ConfigError, match="another config"):
        tuned(options_of(f"{PROXY} -sl 64"))


@pytest.mark.parametrize(
    ("text", "said"),
    [(None, "has no tuning.json"), ('{"version": 2}', "version 2"), ("[", "damaged"), ('{"version": 1}', "damaged")],
)
def test_a_record_that_cannot_be_read_is_bad_input(tmp_path, capsys, text, said):
    if text:
        (tmp_path / "tuning.json").write_text(text)
    assert (main(["tune", "report", str(tmp_path)]), said in capsys.readouterr().err) == (2, True)


_NODE = """
import os, subprocess, sys, time
node, what = os.environ["PET_NODE_RANK"], open(sys.argv[1].partition("=")[2]).read()
if what == "fine":
    sys.exit()
if node == "1" and what != "hang":
    sys.exit(what)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)  # as torchrun starts a rank
print(child.pid, flush=True)
child.wait()
"""


def test_the_nodes_outlive_a_trial_that_dies_on_one_or_hangs_and_leave_no_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(index):
        one = Node(index, 2, "127.0.0.1", port, 120)
        one._grace_s = 0.5
        return one

    def trial(name, what, seconds=100):
        return first.lead(Order(["-c", _NODE, "--recipe={recipe}"], what, {}, str(tmp_path / name), seconds))

    with ThreadPoolExecutor() as threads:
        second = threads.submit(lambda: node(1).follow())
        first = node(0)
        full = outcome_of(tmp_path, trial("full", "torch.OutOfMemoryError: CUDA out of memory."))
        hung = outcome_of(tmp_path, trial("hung", "hang", 1))
        fine = trial("fine", "fine")
        first.dismiss()
        second.result()
    assert (full.out_of_memory, full.error[:7], full.step_s) == (True, "Node 1:", None)
    assert (hung.out_of_memory, "had not ended after 1 s" in hung.error) == (False, True)
    assert [one.status for one in fine] == [0, 0]
    for pid in (word for log in tmp_path.glob("*/*.log") for word in log.read_text().split() if word.isdecimal()):
        assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    with pytest.raises(TrainingError, match="did not all start"):
        Node(0, 2, "127.0.0.1", 0, 1)
