"""Every way of starting a run gives the same training."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from tests import forked
from tests.driver import (
    EXACT,
    ROOT,
    as_user,
    assert_same_losses,
    command,
    hpc,
    metrics,
    photo_folder,
    run,
    status,
    wait_until,
)
from tests.train.data import test_scientific_data as science

pytestmark = pytest.mark.cluster
ON_CPUS = [*EXACT, "train.device=cpu"]
TWO_BY_TWO = ["cluster.nodes=2", "cluster.gpus_per_node=2"]


def test_the_main_job_runs_on_two_nodes_in_the_image(cluster, image):
    by_dali = [*ON_CPUS, "data.backend=dali"]
    hpc("submit", *by_dali, "cluster.launcher=local", "cluster.tasks_per_node=1", "run.dir=alone")
    words = [*by_dali, *TWO_BY_TWO, f"container.image={image}", "eval.enabled=true"]
    words += ["eval.bank_size=300"]
    output = run([sys.executable, "-m", "hpc.submit", *words, "--wait"])
    (folder,) = Path("runs").iterdir()
    assert_same_losses(folder, "alone")
    assert "views by dali" in output
    assert "Scores at step 10" in output
    found = status(folder)
    assert found["state"] == "completed"
    assert [rank["host"] for rank in found["ranks"]] == sorted(cluster.nodes * 2)
    versions = json.loads((folder / "logs/attempt-001/versions.json").read_text())
    assert {"nvidia-npp-cu12", "thin-image"} & versions.keys()  # Only the images have these.
    assert json.loads((folder / "code/snapshot.json").read_text())["image"]["path"] == image


def sbatch(script, *arguments):
    """Not with --wait, which looks only every half minute."""
    job = run(["sbatch", "--parsable", ROOT / f"slurm/{script}.sbatch", *arguments]).strip()
    wait_until(lambda: not run(["squeue", "--noheader"]), every=0.5)
    assert "ExitCode=0:0" in run(["scontrol", "show", "job", job]), Path(
        f"slurm-{job}.out"
    ).read_text()


@pytest.mark.parametrize(("script", "ranks"), [("one-node", 2), ("multi-node", 4)])
def test_a_hand_written_script(cluster, exact_run, script, ranks):
    sbatch(script, *ON_CPUS)
    (folder,) = Path("runs").iterdir()
    assert_same_losses(folder, exact_run)
    assert (status(folder)["state"], metrics(folder)[0]["world_size"]) == ("completed", ranks)


def test_the_evaluation_script_scores_as_one_process_does(cluster, exact_run):
    shutil.copytree(exact_run, "run")
    subprocess.run(["chmod", "-R", "a+rwX", "run"], check=True)
    sbatch("evaluate", "run")
    forked.hpc("evaluate", "run", "--out=alone.json")
    assert Path("run/eval.json").read_text() == Path("alone.json").read_text()
    assert status("run")["state"] == "completed"


def test_srun_inside_salloc(cluster, exact_run):
    run(
        [
            "salloc",
            "--nodes=2",
            "--ntasks-per-node=1",
            "srun",
            *command("run", *ON_CPUS, "run.dir=run"),
        ]
    )
    assert_same_losses("run", exact_run)


def test_torchrun_on_two_machines_without_slurm(cluster, start, exact_run):
    torchrun = ["torchrun", "--nnodes=2", f"--master-addr={cluster.nodes[0]}"]
    machines = [
        start(
            cluster.command(
                "on", node, *torchrun, f"--node-rank={index}", "-m", "hpc", "train", *ON_CPUS
            )
        )
        for index, node in enumerate(cluster.nodes)
    ]
    for machine in machines:
        assert machine.wait(180) == 0, machine.stdout.read()
    (folder,) = Path("runs").iterdir()
    assert_same_losses(folder, exact_run)
    assert [rank["host"] for rank in status(folder)["ranks"]] == cluster.nodes


def test_a_users_own_ddp_script(cluster, image):
    Path("train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "total = torch.tensor(dist.get_rank() + 20)\n"
        "dist.all_reduce(total)\n"
        "print('the sum is', int(total))\n"
    )
    words = ["run.command=[python, train.py]", "run.code=train.py", f"container.image={image}"]
    assert "the sum is 41" in hpc("submit", "simclr.yaml", "cluster.nodes=2", *words, "--wait")


@pytest.mark.parametrize(
    ("request_", "ordinals"),
    [("gpus-per-node=2", [0, 1]), ("gres=gpu:2", [0, 1]), ("gpus-per-task=1", [0, 0])],
)
def test_each_rank_binds_its_own_gpu_however_they_were_asked_for(cluster, request_, ordinals):
    Path("bind.py").write_text(
        "import os\nfrom hpc.scheduler import ranks\n"
        "place = ranks.slurm_place(os.environ)\n"
        "binding = ranks.choose_gpu(place, os.environ, 2)\n"
        "print(place.rank, binding.visible[binding.ordinal], binding.ordinal)\n"
    )
    srun = ["srun", "--quiet", "--nodes=2", "--ntasks-per-node=2", f"--{request_}"]
    found = sorted(run([*srun, sys.executable, "bind.py"]).splitlines())
    assert found == [f"{rank} {rank % 2} {ordinals[rank % 2]}" for rank in range(4)]

    Path("mine.py").write_text(
        "from os import environ as env\n"
        "gpu = env['CUDA_VISIBLE_DEVICES'].split(',')[int(env['LOCAL_RANK'])]\n"
        "print(f'rank {env[\"RANK\"]} has GPU {gpu}')\n"
    )
    output = run([*srun, *command("run", "simclr.yaml", "run.command=[python, mine.py]")])
    assert all(f"rank {rank} has GPU {rank % 2}" in output for rank in range(4))


@pytest.mark.parametrize("image", [".sif", ".tar"], indirect=True)
def test_the_host_stays_out_of_the_container_and_the_jobs_values_go_in_whole(
    cluster, image, tmp_path
):
    top = tmp_path / 'it\'s, 100% "caf\xe9" $x'
    Path("home/.local/lib/python3.11/site-packages").mkdir(parents=True)
    Path("home/.local/lib/python3.11/site-packages/numpy.py").write_text("raise SystemExit(9)")
    Path("poison").mkdir()
    awkward = "a,b 'c' \"d\" $HOME $(id) `id` \\"
    host = {
        "LD_PRELOAD": "/no/such.so",
        "PYTHONPATH": str(tmp_path / "poison"),
        "NCCL_NET": awkward,
        "SLINGSHOT_VNIS": "4,5",
    }
    # Where Python looks for ~/.local. Apptainer decides HOME itself.
    inside = [f"container.env.PYTHONUSERBASE={tmp_path}/home/.local", f"container.env.X={awkward}"]
    Path("poison/numpy.py").write_text(
        "import sys; assert 'opt/venv' not in sys.prefix; raise ImportError"
    )
    Path("look.py").write_text(
        "import json, os, site, sys, numpy\n"
        "found = dict(os.environ), sys.path, site.ENABLE_USER_SITE, os.stat('/dev/shm').st_dev\n"
        "name = '{SIMCLR_HPC_RUN_DIR}/seen{RANK}'.format_map(os.environ)\n"
        "open(name, 'w').write(json.dumps(found))\n"
    )
    words = ["run.command=[python, look.py]", f"container.image={image}", "cluster.gpus_per_node=2"]
    hpc(
        "submit",
        "simclr.yaml",
        *words,
        *inside,
        f"run.dir={str(top).replace('$', '$$')}",
        "--wait",
        env=host,
    )
    for rank in "01":
        env, path, user_site, shm = json.loads((top / f"seen{rank}").read_text())
        assert not env.keys() & {"LD_PRELOAD", "PYTHONPATH"}
        assert not [entry for entry in path if "poison" in entry or ".local" in entry]
        assert (env["PYTHONNOUSERSITE"], user_site) == ("1", False)
        assert (env["NCCL_NET"], env["X"], env["CUDA_VISIBLE_DEVICES"]) == (awkward, awkward, "0,1")
        assert env["SLINGSHOT_VNIS"] == "4,5"
        assert (env["SLURM_PROCID"], shm) == (rank, Path("/dev/shm").stat().st_dev)
    assert (top / "logs/job.log").exists()


def test_data_behind_symlinks_is_seen_in_the_container(
    cluster, image, tmp_path_factory, monkeypatch
):
    far, near = tmp_path_factory.mktemp("far"), tmp_path_factory.mktemp("near")
    far.chmod(0o755)
    near.chmod(0o755)
    photo_folder(far / "cats", 2)
    (near / "set").mkdir()
    (near / "set/cat").symlink_to(far / "cats")
    (near / "set/lost+found").mkdir(mode=0o700)
    Path("data").symlink_to(near / "set")
    words = ["data.path=data", "run.command=[ls, data/cat/]", f"container.image={image}"]
    # Without the default binds, /tmp is not simply there.
    assert "001.jpg" in hpc(
        "submit", "simclr.yaml", *words, "--wait", env={"APPTAINER_NO_MOUNT": "tmp"}
    )


def test_a_sweep_is_one_array_and_can_be_submitted_from_inside_a_job(cluster):
    Path("sweep.yaml").write_text(
        "run:\n  dir: sweep\n"
        "  command: [sh, -c, 'grep seed: $SIMCLR_HPC_RUN_DIR/config.yaml']\n"
        "cluster: {nodes: 1-2, partition: [low, high], mem_gb: 1}\n"
    )
    inner = shlex.join(command("submit", "sweep.yaml", "--sweep=run.seed=5,6", "--wait"))
    output = run(["srun", "--mem-per-cpu=300", "--cpus-per-task=3", "sh", "-c", inner])
    first, second = (status(folder) for folder in sorted(Path("sweep").glob("*seed*")))
    assert ("seed: 5" in output, "seed: 6" in output) == (True, True)
    assert (first["job_id"][-2:], second["job_id"]) == ("_0", first["job_id"][:-2] + "_1")


def shell(*words):
    line = as_user(command("shell", *words))
    terminal = pexpect.spawn(line[0], line[1:], timeout=60, encoding="utf-8")
    terminal.expect_exact("(simclr-hpc)")
    return terminal


@pytest.mark.parametrize("image", [".sif", ".tar"], indirect=True)
def test_a_shell_opens_in_the_jobs_container_and_environment(cluster, image):
    words = [f"container.image={image}", "cluster.gpus_per_node=2", "cluster.setup=export NCCL_X=7"]
    terminal = shell("simclr.yaml", *words)
    terminal.sendline(
        'echo "=$(hostname) $CUDA_VISIBLE_DEVICES $NCCL_X $(which python)"; python -m hpc --version'
    )
    terminal.expect_exact(f"={cluster.nodes[0]} 0,1 7 /opt/venv/bin/python")
    terminal.expect(r"simclr-hpc \d")
    terminal.sendline("exit")
    terminal.expect(pexpect.EOF)


def test_a_shell_joins_a_running_job(cluster):
    hpc("submit", "simclr.yaml", *TWO_BY_TWO, "run.command=[sleep, 300]", "run.dir=run")
    wait_until(lambda: status("run")["state"] == "running")
    terminal = shell("--attach", "run", "--node", cluster.nodes[1])
    terminal.sendline('echo "=$(hostname) $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES"; exit')
    terminal.expect_exact(f"={cluster.nodes[1]} {status('run')['job_id']} 0,1")
    terminal.expect(pexpect.EOF)


def test_one_rank_of_several_can_be_debugged(cluster, image):
    Path("mine.py").write_text(
        "import os\nrank = int(os.environ['RANK'])\nif rank == 1: breakpoint()\npass"
    )
    words = command(
        "run", "simclr.yaml", "run.command=[python, mine.py]", f"container.image={image}"
    )
    line = as_user(["srun", "--ntasks=2", "--unbuffered", "--input=1", *words])
    terminal = pexpect.spawn(line[0], line[1:], timeout=60)
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p rank + 4241")
    terminal.expect_exact("4242")
    terminal.sendline("continue")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0


@pytest.mark.parametrize("cluster", ["current", "old"], indirect=True)
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_range_of_nodes_takes_all_that_are_free(cluster, gpus):
    words = ["cluster.nodes=1-8", f"cluster.gpus_per_node={gpus}", "cluster.sbatch.exclusive=true"]
    output = hpc("submit", "simclr.yaml", *words, "run.command=[printenv, WORLD_SIZE]", "--wait")
    assert f"\n{2 * gpus}\n" in output


def test_rows_of_18_by_9_train_from_hdf5_with_a_users_model(cluster, image, pytestconfig):
    if pytestconfig.getoption("--real-image"):
        pytest.skip("the real image is built without h5py")
    science.write_examples()
    science.write_storms()
    words = ["storms.yaml", "train.device=cpu", "train.steps=30", "log.report=false", *TWO_BY_TWO]
    hpc("submit", *words, f"container.image={image}", "run.dir=run", "--wait")
    trained = science.scores_of("run")
    forked.hpc("evaluate", "run", "--predictions=p.npz", "--out=again.json", "cluster.nodes=1")
    science.assert_yes_or_no_scores(trained, "p.npz")
    assert trained["average_precision"] > 0.6
