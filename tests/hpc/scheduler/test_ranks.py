import pytest

from hpc.errors import InputError
from hpc.node import cgroups
from hpc.scheduler import layout, ranks
from hpc.scheduler.ranks import Binding, Place
from hpc.settings import recipe
from hpc.tasks import launch

SECOND_OF_TWO = Place(rank=3, world_size=4, local_rank=1, tasks_on_node=2)


@pytest.mark.parametrize(
    ("env", "on_node", "visible", "ordinal"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, 2, "0,1", 1),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, 2, "2,3", 1),
        ({"CUDA_VISIBLE_DEVICES": "0"}, 1, "0", 0),
        ({"CUDA_VISIBLE_DEVICES": "3"}, 1, "3", 0),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a1,GPU-b2"}, 2, "GPU-a1,GPU-b2", 1),
        ({"CUDA_VISIBLE_DEVICES": "MIG-a1,MIG-b2"}, 1, "MIG-b2", 0),
        ({}, 4, "0,1,2,3", 1),
        ({"SLURM_STEP_GPUS": "2,3"}, 4, "2,3", 1),
        ({"SLURM_STEP_GPUS": "2,3"}, 2, "0,1", 1),
    ],
)
def test_each_shape_of_visible_devices_gives_the_right_gpu(env, on_node, visible, ordinal):
    assert ranks.choose_gpu(SECOND_OF_TWO, env, on_node) == Binding(
        tuple(visible.split(",")), ordinal
    )


@pytest.mark.parametrize(
    ("visible", "message"), [("0,1", "3 tasks but 2 GPUs"), ("0,0,1", "repeated"), ("-1", "0 GPUs")]
)
def test_too_few_gpus_are_refused(visible, message):
    with pytest.raises(InputError, match=message):
        ranks.choose_gpu(Place(tasks_on_node=3), {"CUDA_VISIBLE_DEVICES": visible}, 2)


@pytest.mark.parametrize("env", [{"CUDA_VISIBLE_DEVICES": "1"}, {"SLURM_STEP_GPUS": "2,3"}])
def test_a_users_script_is_refused_where_local_rank_is_not_its_gpu(env):
    ranks.check_local_rank_is_the_device(SECOND_OF_TWO, {"CUDA_VISIBLE_DEVICES": "2,3"})
    with pytest.raises(InputError, match="--gpus-per-node"):
        ranks.check_local_rank_is_the_device(SECOND_OF_TWO, env)


def test_a_task_finds_its_place_in_an_uneven_step():
    env = {"SLURM_STEP_NUM_TASKS": "5", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_PROCID": "4"}
    env |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "2", "SLURM_STEP_NODELIST": "a[08-09],b"}
    start = launch.from_environment(env | {"RANK": "0"})
    assert start.place == Place(rank=4, world_size=5, local_rank=0, tasks_on_node=1)
    assert start.hosts == ["a08", "a08", "a09", "a09", "b"]


def test_half_set_variables_are_refused():
    with pytest.raises(InputError, match="LOCAL_RANK is not set"):
        ranks.standard_place({"RANK": "1", "WORLD_SIZE": "2"})
    with pytest.raises(InputError, match="start it with srun"):
        launch.from_environment({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"})


@pytest.mark.parametrize(
    ("everyone", "limit", "threads"),
    [
        ([range(8), range(8, 16)], 99, 8),
        ([range(12)] * 3, 99, 4),
        ([range(64)] * 2, 6, 6),
        ([range(2)] * 4, 99, 1),
    ],
)
def test_ranks_split_the_cpus_that_they_share(everyone, limit, threads):
    assert ranks.cpu_share(everyone[0], everyone, limit) == threads


def test_cgroup_limits_are_found_in_a_group_above(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/cpu.max": "max 100000",
        "sys/fs/cgroup/job/cpu.max": "250000 100000",
        "sys/fs/cgroup/job/memory.events": "oom 3\noom_kill 2\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroups.cpu_quota(tmp_path), cgroups.oom_kills(tmp_path)) == (2.5, 2)


@pytest.mark.parametrize(
    ("overrides", "gpus_here", "tasks", "gpus"),
    [
        ([], 0, 2, 0),
        ([], 4, 4, 4),
        (["cluster.gpus_per_node=1"], 4, 1, 1),
        (["train.device=cpu"], 4, 2, 0),
        (["train.device=cpu", "cluster.gpus_per_node=3"], 0, 3, 0),
    ],
)
def test_the_local_layout(overrides, gpus_here, tasks, gpus):
    found = layout.on_this_machine(recipe.load("simclr.yaml", overrides), gpus_here)
    assert (found.tasks_per_node, found.gpus_per_node) == (tasks, gpus)


def test_a_task_of_an_array_goes_by_its_own_id():
    """The last task's SLURM_JOB_ID is the array's, and requeueing that would restart every run."""
    env = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    assert launch.from_environment(env | {"ENVIRONMENT": "BATCH"}).job_id == "7_2"
