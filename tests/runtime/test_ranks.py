import pytest

from perf_recipes.errors import ConfigError
from perf_recipes.runtime.ranks import Ranks, first_host

SRUN = {
    "SLURM_JOB_ID": "123456",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "8",
    "SLURM_LOCALID": "1",
    "SLURM_TASKS_PER_NODE": "4(x2)",
    "SLURM_JOB_NODELIST": "gpu[03-04]",
}
TORCHRUN = {
    "RANK": "3",
    "WORLD_SIZE": "16",
    "LOCAL_RANK": "3",
    "LOCAL_WORLD_SIZE": "8",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "1234",
}


def test_no_launcher_is_one_process():
    assert Ranks.from_environment({}) == Ranks(0, 1, 0, 1, None)


def test_one_slurm_task_for_each_gpu():
    assert Ranks.from_environment(SRUN) == Ranks(5, 8, 1, 4, ("gpu03", 23456))


def test_torchrun_wins_over_the_slurm_task_that_started_it():
    assert Ranks.from_environment(SRUN | TORCHRUN) == Ranks(3, 16, 3, 8, ("head", 1234))


def test_a_batch_script_is_not_a_task():
    batch = {name: value for name, value in SRUN.items() if name != "SLURM_STEP_ID"}
    assert Ranks.from_environment(batch) == Ranks()


def test_kubeflow_names_the_master():
    env = {"RANK": "0", "WORLD_SIZE": "2", "PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": "29501"}
    assert Ranks.from_environment(env).rendezvous == ("job-node-0-0.job", 29501)


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [("n1", "n1"), ("n1,n2", "n1"), ("n[007-009,011],m1", "n007"), ("r[1,3]-n[05-06]", "r1-n05"), ("a,b[1-2]", "a")],
)
def test_first_host(nodelist, host):
    assert first_host(nodelist) == host


def test_a_variable_that_is_no_number_is_named():
    with pytest.raises(ConfigError, match="WORLD_SIZE must be a whole number, not 'auto'"):
        Ranks.from_environment({"RANK": "0", "WORLD_SIZE": "auto"})
