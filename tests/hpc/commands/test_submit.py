"""The commands from outside, with small programs in the trainer's place so that they are quick."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pexpect
import pytest

from hpc import catalog
from tests.driver import ROOT, command, hpc, is_alive, photo_folder, run, status, wait_until

LOCAL = ["simclr.yaml", "cluster.launcher=local", "train.device=cpu", "run.dir=run"]
NO_PLAN = "run.command=[hostname]"
"""A dry run of the trainer would import torch for its plan, which takes seconds."""


def program(source, *more):
    Path("mine.py").write_text(f"import os, sys, time\nfrom pathlib import Path\n{source}\n")
    return [*LOCAL, "run.command=[python, mine.py]", "run.code=mine.py", *more]


SLEEPER = "Path(f'pid{os.environ[\"RANK\"]}').write_text(str(os.getpid())); time.sleep(300)"


def sleeper_pids():
    files = [Path(f"pid{rank}") for rank in range(2)]
    wait_until(lambda: all(file.exists() and file.read_text() for file in files))
    return [int(file.read_text()) for file in files]


def test_a_dry_run_needs_neither_torch_nor_dali_and_writes_nothing(tmp_path):
    block = "import sys; sys.modules.update(dict.fromkeys(['torch', 'nvidia', 'numpy', 'PIL']))"
    script = f"{block}; import runpy; runpy.run_module('hpc.submit', run_name='__main__')"
    output = run([sys.executable, "-c", script, "simclr.yaml", "cluster.nodes=2", "--dry-run"])
    assert "Using the bundled recipe" in output
    assert "batch_size: 128" in output
    assert "#SBATCH --nodes=2" in output
    assert list(tmp_path.iterdir()) == []


def test_a_users_own_train_py_is_never_taken_for_ours():
    for name in ("train", "pipelines", "secrets"):
        Path(f"{name}.py").write_text("raise SystemExit('the wrong one')")
    assert "#SBATCH" in run([sys.executable, "-m", "hpc.submit", "simclr.yaml", "--dry-run"])
    Path("secrets.py").unlink()
    assert "#SBATCH" in hpc("submit", "simclr.yaml", "--dry-run", NO_PLAN, env={"PYTHONPATH": "."})


def test_python_m_hpc_lists_every_command():
    listed = [line.split()[0] for line in hpc("--help").splitlines()[2:]]
    assert listed == list(catalog.COMMANDS)
    assert "Did you mean status?" in hpc("stats", expect=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "command line: train.epoch is not a recipe key. Did you mean"),
        ("train.epochs", "is not an override"),
        ("data.path=missing", "missing does not exist"),
        ("data.path=empty", "holds no images"),
        ("data.path=photos", "data.path has only 3 images"),
        ("data.val_path=photos", "has no label. In a folder, each class is a subfolder"),
        ("cluster.tasks_per_node=200", "fewer than the 200 ranks"),
        ("cluster.nodes=2", "Submit from a login node"),
        ("container.image=no.sif", "python -m hpc image"),
        ("container.image=project/text", "which is text, not an image"),
        ("run.command=[python, nope.py]", "names nope.py, which does not exist"),
        ("run.dir=photos/000.jpg/run", "is not a writable folder"),
        ("run.dir=project", "has a config.yaml of its own"),
    ],
)
def test_a_mistake_stops_with_one_message_before_any_work(override, message):
    Path("empty").mkdir()
    Path("project").mkdir()
    Path("project/config.yaml").touch()
    Path("project/text").write_text("a: b")
    photo_folder("photos", 3)
    output = hpc("submit", *LOCAL, override, expect=2)
    assert message in output
    assert "Traceback" not in output
    assert not Path("run").exists()


def test_a_folder_of_splits_has_only_its_training_images_before_the_queue():
    photo_folder("set", 4, ["train/ant", "val/ant"])
    output = hpc("submit", *LOCAL, "data.path=set", "train.batch_size=3", "--dry-run", expect=2)
    assert "data.path has only 2 images" in output


def test_a_run_is_checked_before_the_queue_as_weights_and_for_scoring():
    shutil.copytree(ROOT / "tests/kept/version-1/run", "old")
    output = hpc("submit", *LOCAL, "model={weights: old, backbone: resnet18}", expect=2)
    assert "Pass model.backbone=convnet" in output
    output = hpc("evaluate", "old", "data.val_path=typo", "--submit", expect=2)
    assert "error: data.val_path: " in output


def test_asking_for_gpus_where_there_are_none_is_refused():
    words = ["simclr.yaml", "cluster.launcher=local", "cluster.gpus_per_node=2"]
    output = hpc("submit", *words, env={"CUDA_VISIBLE_DEVICES": ""}, expect=2)
    assert "train.device=cpu" in output


def test_a_cluster_that_is_set_up_wrongly_never_means_training_here():
    output = hpc("submit", "simclr.yaml", env={"SLURM_CONF": "/no/slurm.conf"}, expect=2)
    assert "cluster.launcher=local" in output
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_program_gets_the_standard_variables_and_runs_from_the_snapshot():
    source = (
        "import json; Path(os.environ['RANK']).write_text(json.dumps([__file__, dict(os.environ)]))"
    )
    hpc("submit", *program(source, "nccl.env.NCCL_IB_TC=106"))
    for rank in "01":
        file, env = json.loads(Path(rank).read_text())
        assert Path(file) == Path("run/code/user/mine.py").absolute()
        assert (env["LOCAL_RANK"], env["WORLD_SIZE"], env["NCCL_IB_TC"]) == (rank, "2", "106")
        assert "SIMCLR_HPC_HEARTBEAT" not in env
    assert status("run")["state"] == "completed"


@pytest.mark.slow
def test_submitting_again_from_anywhere_keeps_the_old_snapshot(monkeypatch):
    hpc("submit", *program("print('one')"))
    program("print('two')")
    Path("other").mkdir()
    Path("other/mine.py").write_text("print('the wrong one')")
    with monkeypatch.context() as patch:
        patch.chdir("other")
        output = hpc("submit", "../run")
    assert "two" in output
    assert "code.1" in output
    assert "one" in Path("run/code.1/user/mine.py").read_text()
    assert json.loads(Path("run/code/snapshot.json").read_text())["format_version"] == 1


@pytest.mark.slow
def test_one_ranks_exception_ends_all_at_once_with_one_story():
    source = f"if os.environ['RANK'] == '1': time.sleep(0.5); {{}}['oops']\n{SLEEPER}"
    output = hpc("submit", *program(source, "run.managed=true"), expect=1)
    assert output.count("error:") == 1
    found = status("run")
    assert (found["state"], found["restarts"]) == ("failed", 0)
    assert found["reason"] == f"rank 1 on {os.uname().nodename}: KeyError: 'oops'"
    assert not is_alive(int(Path("pid0").read_text()))
    assert "failed" in hpc("status", ".").splitlines()[1]


@pytest.mark.slow
def test_a_killed_program_restarts_only_if_it_opts_in():
    killed = "os.kill(os.getpid(), 9)"
    hpc("submit", *program(killed), expect=1)
    assert status("run")["restarts"] == 0
    shutil.rmtree("run")
    output = hpc("submit", *program(killed, "run.managed=true", "cluster.max_restarts=2"), expect=1)
    assert "Gave up after 2 restarts" in output
    assert status("run")["restarts"] == 2


@pytest.mark.slow
def test_a_live_run_keeps_its_folder_and_a_dead_one_leaves_nothing_behind(start):
    launcher = start(
        command("submit", *program(SLEEPER, "run.command=[sh, -c, 'python mine.py; true']"))
    )
    pids = sleeper_pids()
    assert status("run")["state"] == "running"
    assert f"in use by process {launcher.pid}" in hpc("submit", "run", expect=2)
    shutil.copytree("run", "copy")
    hpc("submit", "copy", "run.command=[true]")

    launcher.kill()
    wait_until(lambda: not any(map(is_alive, pids)), timeout=20)
    assert status("run")["state"] == "failed"
    hpc("submit", "run", "run.command=[true]")


CONTRACT = """
while not os.path.exists(os.environ["SIMCLR_HPC_STOP"]):
    Path(os.environ["SIMCLR_HPC_HEARTBEAT"]).touch()
    Path("started" + os.environ["RANK"]).touch()
    time.sleep(0.05)
time.sleep(int(os.environ["RANK"]))
Path("saved" + os.environ["RANK"]).touch()
sys.exit(75)
"""


@pytest.mark.parametrize(
    ("how", "state", "code"), [("^C", "stopped", 75), ("cancel", "cancelled", 1)]
)
@pytest.mark.slow
def test_a_program_that_keeps_the_contract_saves_before_it_stops(start, how, state, code):
    launcher = start(command("submit", *program(CONTRACT, "run.managed=true")))
    wait_until(Path("started1").exists)
    if how == "cancel":
        hpc("cancel", "run")
    else:
        launcher.send_signal(signal.SIGINT)
        launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == code
    assert status("run")["state"] == state
    assert Path("saved1").exists()


@pytest.mark.slow
def test_a_program_that_stops_beating_is_ended_only_if_it_opts_in():
    source = "Path(os.environ.get('SIMCLR_HPC_HEARTBEAT', 'x')).touch(); time.sleep({})".format
    watch = ["watchdog.stall_s=1", "cluster.max_restarts=0"]
    hpc("submit", *program(source(2), *watch))
    output = hpc("submit", *program(source(300), *watch, "run.managed=true"), expect=1)
    assert "no progress for 1 s" in output


@pytest.mark.slow
def test_a_local_sweep_has_a_folder_for_each_value():
    source = (
        "print('seed', 'seed: 2' in open(os.environ['SIMCLR_HPC_RUN_DIR'] + '/config.yaml').read())"
    )
    output = hpc("submit", *program(source), "--sweep", "run.seed=1,2")
    assert [line for line in output.splitlines() if line.startswith("seed")] == [
        "seed False",
        "seed True",
    ]
    assert sorted(path.name for path in Path("run").iterdir()) == ["run.seed=1", "run.seed=2"]


@pytest.mark.slow
def test_cancelling_one_run_of_a_local_sweep_leaves_the_others(start):
    words = program(CONTRACT, "run.managed=true", "cluster.tasks_per_node=1")
    launcher = start(command("submit", *words, "--sweep", "run.seed=0,1,2"))
    wait_until(Path("started0").exists)
    first, second, third = sorted(Path("run").iterdir())
    hpc("cancel", second)
    hpc("cancel", first)
    wait_until(lambda: status(third)["state"] == "running")
    hpc("cancel", "run")
    launcher.wait(60)
    found = [status(folder) for folder in (first, second, third)]
    assert [each["state"] for each in found] == ["cancelled"] * 3
    assert [each["attempt"] for each in found] == [1, 0, 1]


def test_a_users_program_can_be_debugged_at_a_terminal():
    words = command("submit", *program("x = 6; breakpoint(); pass", "cluster.tasks_per_node=1"))
    terminal = pexpect.spawn(words[0], words[1:], timeout=60)
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p x * 707")
    terminal.expect_exact("4242")
    terminal.sendline("continue")
    terminal.expect_exact("Completed")


def test_a_bundled_file_is_copied_out_and_none_is_overwritten():
    assert "example-efa.yaml" in hpc("copy")
    hpc("copy", "simclr-cifar10.yaml", "mine.yaml")
    assert "temperature: 0.5" in hpc("submit", "mine.yaml", "--dry-run", NO_PLAN)
    assert "exists" in hpc("copy", "simclr.yaml", "mine.yaml", expect=2)
    assert "Did you mean simclr.def?" in hpc("copy", "simclr.df", expect=2)
