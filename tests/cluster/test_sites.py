"""The filters, limits and customs of real sites."""

import re
import time
from pathlib import Path

import pytest

from tests.cluster.stand_ins import CONTRACT, managed, preempt, started_run
from tests.driver import ROOT, command, hpc, is_alive, run, status, wait_until

pytestmark = pytest.mark.cluster
TRIVIAL = ["simclr.yaml", "run.command=[true]", "run.dir=run"]
BOTH_RUNTIMES = pytest.mark.parametrize("image", [".sif", ".tar"], indirect=True)


def job_fields(folder):
    return run(["scontrol", "show", "job", status(folder)["job_id"]])


def test_the_submit_filter_decides_and_its_words_are_not_replaced(cluster):
    output = hpc("submit", *TRIVIAL, "cluster.time=2-0", "cluster.account=other", expect=2)
    assert ("must name their project" in output, "allows" in output) == (True, False)
    assert "warning" not in hpc("submit", *TRIVIAL, "cluster.time=2-0")
    assert "Partition=gpu" in job_fields("run")


def test_a_job_over_its_partitions_time_is_queued_with_a_warning(cluster):
    output = hpc("submit", *TRIVIAL, "cluster={partition: high, time: 2:00:00}")
    assert re.search(r"(?s)warning: .*allows 1:00:00.*It would fit in: .*low", output)
    wait_until(lambda: "PartitionTimeLimit" in status("run")["reason"], every=1)


def test_a_refused_option_can_be_left_out_and_srun_takes_others(cluster):
    words = ["simclr.yaml", "run.command=[printenv, WORLD_SIZE]", "cluster.gpus_per_node=3"]
    words += ["cluster.sbatch.comment=whole-nodes", "run.dir=run", "cluster.srun.label=true"]
    assert "must not ask for GPUs" in hpc("submit", *words, expect=2)
    hpc("submit", *words, "cluster.omit=gpus-per-node", "--wait")
    assert "2: 3\n" in Path("run/logs/job.log").read_text()


def test_a_site_that_hides_its_partitions_takes_a_job(cluster, wrap_program):
    env = wrap_program("sinfo", "echo 'slurm_load_partitions: Access/permission denied'; exit 1")
    hpc("submit", *TRIVIAL, "cluster.time=5", env=env)
    assert "Invalid feature" in hpc(
        "submit", *TRIVIAL[:2], "cluster.constraint=x", env=env, expect=2
    )


def test_a_job_that_was_queued_although_sbatch_timed_out_is_found(cluster, wrap_program):
    failure = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
    env = wrap_program("sbatch", f'real "$@" >/dev/null 2>&1; {failure}')
    output = hpc("submit", *TRIVIAL, "cluster.sbatch.hold=true", env=env)
    assert f"Submitted job {run(['squeue', '--noheader', '--format=%i']).strip()}:" in output


def test_a_job_on_another_cluster_is_followed_and_cancelled(cluster):
    env = {"SLURM_CONF": cluster.config.with_name("second.conf")}
    words = [*managed(), f"cluster.sbatch.clusters={cluster.name}"]
    hpc("submit", *words, "cluster.sbatch.hold=true", "run.dir=held", env=env)
    assert "JobHeldUser" in hpc("status", "held", env=env)
    hpc("cancel", "held", env=env)
    hpc("submit", *words, env=env)
    folder = started_run()
    assert "is in use by job" in hpc("submit", folder, env=env, expect=2)
    hpc("cancel", folder, env=env)
    assert (folder / "saved").exists()
    assert run(["squeue", "--noheader"]) == ""


SLOW_TO_SAVE = """
import os, pathlib, time
run = pathlib.Path(os.environ["SIMCLR_HPC_RUN_DIR"])
if not (run / "started").exists():
    (run / "started").touch()
    time.sleep(100)
"""


def test_a_preemption_that_cancels_in_a_hidden_partition_is_followed_by_a_new_job(cluster):
    hpc("submit", *managed(SLOW_TO_SAVE), "cluster.partition=scavenge")
    folder = started_run()
    preempt()
    hpc("status", folder, "--follow")
    assert status(folder)["restarts"] == 1


def test_a_finished_run_does_not_start_again_when_slurm_requeues_its_job(cluster):
    hpc("submit", "simclr.yaml", "run.command=[sh, -c, 'echo >>starts']", "run.dir=run",
        "cluster.sbatch.requeue=true", "--wait")  # fmt: skip
    run(["scontrol", "requeue", status("run")["job_id"]])
    wait_until(lambda: "without starting it again" in Path("run/logs/job.log").read_text())
    assert (Path("starts").read_text(), status("run")["state"]) == ("\n", "completed")


def test_a_follow_up_job_asks_for_what_the_first_had(cluster):
    Path("job.sbatch").write_text(
        '#!/bin/bash\nsrun python -m hpc run "$@"\npython -m hpc finish --exit-status $? "$@"\n'
    )
    request = ["--gres=gpu:2", "--mem=0", "--job-name=my job", "--no-requeue", "--qos=short", "-t5"]
    job = run(["sbatch", "--parsable", *request, "job.sbatch", *managed()]).strip()
    folder = started_run()
    run(["scancel", "--signal=URG", job])
    hpc("status", folder, "--follow")
    found = job_fields(folder)
    assert f"JobId={job} " not in found
    for field in ("JobName=my job", "TresPerNode=gres/gpu:2", "MinMemoryNode=0 ", "QOS=short"):
        assert field in found


def test_the_sites_wait_time_does_not_kill_a_rank_that_ends_last(cluster):
    Path("mine.sh").write_text('[ "$RANK" = 1 ] || { sleep 8; touch done; }')
    run(["srun", "--ntasks=2", *command("run", "simclr.yaml", "run.command=[sh, mine.sh]")])
    assert Path("done").exists()


def test_running_out_of_the_jobs_memory_names_both_ways_to_get_more(cluster):
    words = managed("bytearray(b'x') * 10**9")
    output = hpc("submit", *words, "cluster.mem_gb=0.3", "run.dir=run", "--wait", expect=1)
    assert re.search(r"memory.*\n.*cluster.mem_gb, or cluster.cpus_per_task", output)
    assert status("run")["restarts"] == 0


TIDY_ON_TERM = """
import os, pathlib, signal, time
def tidy(*_):
    time.sleep(1)
    pathlib.Path("tidied").write_text(pathlib.Path("/opt/venv/pyvenv.cfg").read_text())
    os._exit(1)
signal.signal(signal.SIGTERM, tidy)
pathlib.Path(os.environ["SIMCLR_HPC_RUN_DIR"], "started").touch()
time.sleep(100)
"""


@BOTH_RUNTIMES
def test_a_program_that_is_told_to_end_can_still_read_its_image(cluster, image):
    hpc("submit", *managed(TIDY_ON_TERM)[:2], f"container.image={image}")
    hpc("cancel", started_run())
    assert "home" in Path("tidied").read_text()


STALLS = """
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pathlib.Path("pid").write_text(str(os.getpid()))
pathlib.Path(os.environ["SIMCLR_HPC_HEARTBEAT"]).touch()
time.sleep(100)
"""


@BOTH_RUNTIMES
def test_the_watchdog_ends_a_container_with_no_help_from_slurm(cluster, image):
    words = [*managed(STALLS), f"container.image={image}", "cluster.launcher=local"]
    words += ["cluster.tasks_per_node=1", "watchdog.stall_s=2", "cluster.max_restarts=0"]
    assert "no progress for 2 s" in hpc("submit", *words, expect=1)
    wait_until(lambda: not is_alive(int(Path("pid").read_text())), timeout=5)


def test_following_and_cancelling_ask_the_controller_and_the_file_server_little(cluster, start):
    hpc("submit", *managed(CONTRACT.replace("time.sleep(1)", "time.sleep(8)")))
    folder = started_run().absolute()
    asked, began = cluster.questions(), time.monotonic()
    start(command("status", folder, "--follow"))
    supervisor = run(["pgrep", "--newest", "--full", f"hpc run {folder}"]).strip()
    trace = ["timeout", "10", "strace", "-e", "trace=%file", "-s", "999", "-p", supervisor]
    calls = run(cluster.command("on", cluster.nodes[0], *trace), expect=124).count(str(folder))
    assert 0 < calls <= 40
    hpc("cancel", folder)
    # One squeue makes three requests. A busy machine takes longer, so the bound grows with time.
    assert (cluster.questions() - asked) / 3 <= 22 + (time.monotonic() - began) / 10


def test_the_doctor_drafts_a_profile_that_slurm_takes(cluster, tmp_path):
    env = {"XDG_CONFIG_HOME": tmp_path}
    output = hpc("doctor", "--write-site", "here", env=env)
    assert "account: one of lab, other" in output
    assert "scavenge" not in output
    hpc("submit", *TRIVIAL, "cluster.site=here", "cluster.sbatch.hold=true", env=env)
    found = job_fields("run")
    for field in ("Partition=low", "CPUs/Task=16", "gres/gpu:4", "TimeLimit=1-00:00:00"):
        assert field in found
    assert "exists" in hpc("doctor", "--write-site", "here", env=env, expect=2)


def test_podman_builds_from_the_same_definition(cluster, image):
    """The real script needs the internet, so this one only leaves a mark."""
    Path("small.def").write_text(
        (ROOT / "containers/simclr.def").read_text().partition("\n%post")[0]
        + "\n%post\n    echo 'for CUDA {{ CUDA }}' >/mark\n\n%environment\n    export A=b:$PATH\n"
    )
    Path("build.py").write_text(
        "import subprocess, sys\nfrom pathlib import Path\n"
        "from hpc.commands.image import build_arguments\n"
        "from hpc.node.definition import Definition\nfrom hpc.node.runtimes import podman\n"
        "definition = Definition(Path('small.def'), build_arguments(sys.argv[1], '13', None))\n"
        "Path('scratch').mkdir()\n"
        "for line in podman.build(definition, Path('out.tar'), ['-v/usr:/usr'], Path('scratch')):\n"
        "    subprocess.run(line, check=True)\n"
    )
    if not (base := Path(image).with_suffix(".tar")).exists():
        pytest.skip("the real image is built only for Apptainer")
    run(["python", "build.py", base])
    words = ["run.command=[sh, -c, 'cat /mark; echo $A']", "container.image=out.tar"]
    assert "for CUDA 13\nb:/usr/local/sbin" in hpc("submit", "simclr.yaml", *words, "--wait")
