import re
from pathlib import Path

import pytest

from hpc.errors import InputError
from hpc.scheduler import batch_script, layout, partitions, site_profile, slurm
from hpc.settings import recipe
from hpc.storage.runfolder import RunFolder


def script(*overrides):
    settings = recipe.load("simclr.yaml", ["cluster.python=python3", *overrides])
    return batch_script.script(
        settings, layout.of(settings, on_slurm=True), [RunFolder(Path("/my run"))]
    )


def options(*overrides):
    return re.findall(r"(?m)^#SBATCH (.*)", script(*overrides))


def test_the_script_is_the_one_on_file():
    overrides = ["cluster.nodes=2", "cluster.gpus_per_node=4", "cluster.time=12:00:00"]
    overrides += ["cluster.partition=gpu", "cluster.mem_gb=1.5", "cluster.setup=module load ${X}"]
    assert script(*overrides) == (Path(__file__).parent / "two-nodes.sbatch").read_text()


def test_gpus_are_asked_for_unless_the_run_is_for_cpus():
    assert "--gpus-per-node=1" in options()
    for override in ("train.device=cpu", "cluster.tasks_per_node=3", "cluster.gpus_per_node=0"):
        assert not [option for option in options(override) if "gpu" in option]


def test_yes_and_no_switch_a_flag_and_are_values_elsewhere():
    found = options("cluster.sbatch={exclusive: yes, hold: no, kill_on_invalid_dep: no, nice: 010}")
    assert {"--exclusive", "--kill-on-invalid-dep=no", "--nice=010"} <= set(found)
    assert not [option for option in found if "hold" in option]


def test_gres_takes_the_place_of_gpus_per_node():
    found = options("cluster.gpus_per_node=4", "cluster.sbatch.gres=gpu:a100:4")
    assert [option for option in found if "gpu" in option] == ["--gres=gpu:a100:4"]


def test_a_users_program_is_neither_warned_nor_requeued_unless_it_opts_in():
    unmanaged = options("run.command=[x]")
    assert [each for each in unmanaged if "signal" in each or "requeue" in each] == ["--no-requeue"]
    assert {"--requeue", "--signal=URG@120"} <= set(options("run.command=[x]", "run.managed=true"))


def test_the_warning_leaves_most_of_a_short_limit():
    assert "--signal=URG@15" in options("cluster.time=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.sbatch.ntasks=3"], "Use cluster.gpus_per_node"),
        (["cluster.sbatch.p=gpu"], "long name"),
        (["cluster.sbatch.gres=gpu:a100:4"], "asks for 4 GPUs a node"),
        (["cluster.srun.container-image=x.sqsh"], "Use container.image"),
        (["cluster.omit=gpu-per-node"], "Did you mean gpus-per-node?"),
    ],
)
def test_options_that_would_break_the_job_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        script(*overrides)


def test_the_environment_neither_beats_the_script_nor_carries_a_surrounding_job(monkeypatch):
    for name in ("SBATCH_PARTITION", "SBATCH_ACCOUNT", "SLURM_JOB_ID", "SLURM_CONF", "MASTER_PORT"):
        monkeypatch.setenv(name, "1")
    env = batch_script.sbatch_environment(script("cluster.partition=gpu"))
    left = {name for name in env if name.startswith(("SBATCH", "SLURM", "MASTER"))}
    assert left == {"SBATCH_ACCOUNT", "SLURM_CONF"}


SINFO = """\
c1|cpu*|infinite|64|256000|(null)
g1|gpu|1-00:00:00|32|256000|gpu:a100:4(S:0-1)
g2|gpu|1-00:00:00|32|256000|gpu:4,shard:8
d1|dgx|4:00:00|128|1000000+|gpu:3g.40gb:6(S:0),gpu:h100:2(S:1)
"""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["partition=gpus"], "Did you mean gpu?"),
        ([], 'nodes in partition "cpu" have 0 GPUs.\nIt would fit in: gpu, dgx.'),
        (["partition=gpu", "gpus_per_node=8"], '"gpu" have 4 GPUs.\nIt would fit in: dgx.'),
        (["partition=gpu", "nodes=3"], "has 2 such nodes"),
        (["partition=gpu", "cpus_per_task=33"], "have 32 CPUs"),
        (["partition=dgx", "time=5:00:00"], "allows 4:00:00"),
    ],
)
def test_a_refusal_is_explained_from_sinfo(overrides, message):
    settings = recipe.load("simclr.yaml", [f"cluster.{each}" for each in overrides])
    ranks = layout.of(settings, on_slurm=True)
    assert message in partitions.explain(partitions.parse(SINFO), settings.cluster, ranks)


def test_a_users_srun_options_stay_text():
    found = script("cluster.srun={cpu-bind: 'a b;$(id)', exact: yes, label: no}")
    assert "--cpus-per-task=4 '--cpu-bind=a b;$(id)' --exact \\" in found


@pytest.mark.parametrize(
    ("site", "wanted", "unwanted"),
    [
        ("lumi", "--gpus-per-node=8", "--gres"),
        ("alps-daint", "--cpus-per-task=72", "--gres"),
        ("vsc-wice", "--clusters=wice", "--mem"),
        ("tacc-lonestar6", "--ntasks-per-node=3", "--gpus"),
        ("csc-roihu", "--gres=gpu:gh200:4", "--gpus"),
    ],
)
def test_a_shipped_profile_asks_as_its_sites_guide_says(site, wanted, unwanted):
    found = options(f"cluster.site={site}", "cluster.mem_gb=100")
    assert wanted in found
    assert not [option for option in found if option.startswith(unwanted)]


def test_a_drafted_profile_takes_the_partition_with_the_most_gpus():
    Path("site.yaml").write_text(site_profile.describe(partitions.parse(SINFO)[:3], ["lab"]))
    wanted = {"--partition=gpu", "--gpus-per-node=4", "--cpus-per-task=8", "--account=lab"}
    assert wanted | {"--time=1-00:00:00"} <= set(options("cluster.site=site.yaml"))


def test_a_job_in_a_state_that_we_do_not_know_is_alive():
    states = ["EXPEDITING", "SPECIAL_EXIT", "NEW_IN_2030", "TIMEOUT", "OUT_OF_MEMORY"]
    assert [slurm.Job(state, "").alive for state in states] == [True] * 3 + [False] * 2
