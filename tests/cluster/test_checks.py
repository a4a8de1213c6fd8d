"""Whatever is wrong before training is said in one line, and soon."""

import re
from pathlib import Path

import pytest

from tests.driver import TINY, altered_code, hpc, photo_folder, run, status

pytestmark = pytest.mark.cluster
TWO_NODES = [*TINY, "cluster.nodes=2", "run.dir=run"]
STARTUP_LIMIT = "watchdog.startup_s=30"
"""It must also cover the imports, on a machine that is busy with other tests."""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.partition=hihg", "Did you mean high?"),
        ("cluster.gpus_per_node=8", 'nodes in partition "low" have 4 GPUs'),
        ("cluster.nodes=3", "has 2 such nodes"),
        ("cluster={qos: short, time: 20}", "QOSMaxWallDurationPerJobLimit"),
        ("cluster.account=nobody", "Invalid account"),
        ("cluster.constraint=a100", "Invalid feature"),
    ],
)
def test_what_the_cluster_lacks_is_found_before_the_queue(cluster, override, message):
    output = hpc("submit", "simclr.yaml", override, expect=2)
    assert re.search(r"Slurm would not take the job: \w", output)
    assert message in output
    assert not Path("runs").exists()


def test_a_controller_that_does_not_answer_never_means_training_here(cluster):
    config = cluster.config.read_text()
    Path("slurm.conf").write_text(f"{config}\nSlurmctldPort=6999\nMessageTimeout=2\n")
    output = hpc("submit", "simclr.yaml", env={"SLURM_CONF": "slurm.conf"}, expect=1)
    assert "controller does not answer" in output
    assert not Path("runs").exists()


def failure(*words, env=None, expect=1):
    hpc("submit", *words, "--wait", env=env, expect=expect, timeout=120)
    found = status("run")
    assert (found["state"], found["restarts"]) == ("failed", 0)
    return found["reason"]


def test_gpus_that_are_not_usable_stop_the_run(cluster, image):
    reason = failure(
        "simclr.yaml",
        "run.dir=run",
        f"container.image={image}",
    )
    assert "no GPU is usable" in reason
    assert "train.device=cpu" in reason


def test_an_image_that_lacks_a_package_is_refused_before_the_queue(cluster, image):
    Path("older").mkdir()
    Path("older/sitecustomize.py").write_text("import sys\nsys.modules['h5py'] = None\n")
    Path("x.h5").touch()
    words = [f"container.image={image}", f"container.env.PYTHONPATH={Path.cwd()}/older"]
    (line,) = hpc("submit", "simclr.yaml", *words, "data.path=x.h5", expect=2).splitlines()[1:]
    assert re.match(r"error: container.image lacks h5py,.* python -m hpc image .* --cuda 1", line)
    assert not Path("runs").exists()


def test_a_set_up_line_that_fails_is_named(cluster):
    Path("lenient.sh").write_text("false\ntrue\n")
    setup = "cluster.setup=[source lenient.sh, no-such-module load x]"
    reason = failure(*TINY, "run.dir=run", setup)
    line = Path("run/job.sbatch").read_text().splitlines().index("no-such-module load x") + 1
    assert f"cluster.setup failed at no-such-module, in line {line} of the batch script." in reason


def test_a_python_that_the_nodes_lack_is_named(cluster):
    assert "/no/python" in failure(*TINY, "run.dir=run", "cluster.python=/no/python")


@pytest.mark.parametrize(
    ("rank", "message"), [(1, "rank 1 ({1}) never arrived"), (0, "rank 0 did not start on {0}")]
)
def test_a_rank_that_never_starts_is_named_with_its_host(cluster, rank, message):
    Path("python").write_text(
        f'#!/bin/sh\n[ "$SLURM_PROCID $4" = "{rank} run" ] && exec sleep 300\nexec python "$@"\n'
    )
    Path("python").chmod(0o755)
    words = [f"cluster.python={Path('python').absolute()}", STARTUP_LIMIT]
    reason = failure(*TWO_NODES, *words)
    assert message.format(*cluster.nodes) in reason


def test_a_blocked_port_is_named(cluster):
    rule = f"ip saddr {cluster.addresses[1]} tcp dport 29500 drop;"
    table = f"table ip wall {{ chain in {{ type filter hook input priority 0; {rule} }}; }}"
    cluster.do("on", cluster.nodes[0], "nft", table)
    try:
        reason = failure(*TWO_NODES, STARTUP_LIMIT, env={"MASTER_PORT": "29500"})
    finally:
        cluster.do("on", cluster.nodes[0], "nft", "delete table ip wall")
    assert (
        f"rank 1 on {cluster.nodes[1]}: could not reach rank 0 at {cluster.addresses[0]}" in reason
    )
    assert "port 29500" in reason
    assert "the port gave no answer" in reason


def test_a_bad_name_is_told_from_a_bad_route(cluster):
    def ask(host):
        code = f"from hpc.node import network; network.wait_for_port({host!r}, 29500, 0)"
        return run(cluster.command("on", cluster.nodes[1], "python", "-c", code), expect=1)

    assert "the name does not resolve" in ask("nowhere")  # The nodes have no name server.
    cluster.do("on", cluster.nodes[1], "ip", "route", "add", "unreachable", cluster.addresses[0])
    try:
        assert "there is no route" in ask(cluster.nodes[0])
    finally:
        cluster.do(
            "on", cluster.nodes[1], "ip", "route", "del", "unreachable", cluster.addresses[0]
        )


def test_different_torch_versions_are_named(cluster):
    older = "import torch\nif os.environ['RANK'] == '1': torch.__version__ = '2.11.0'"
    reason = failure(*TWO_NODES, env=altered_code("code", older), expect=2)
    assert re.search(rf"differ in torch: .* rank 1 on {cluster.nodes[1]} has 2.11.0", reason)


def test_different_data_on_two_nodes_is_named(cluster):
    photo_folder("photos", 8)
    photo_folder("fewer", 7)
    Path("python").write_text(
        '#!/bin/sh\n[ "$SLURM_PROCID" = 1 ] || exec python "$@"\n'
        "exec unshare --map-current-user --keep-caps --mount "
        'sh -c \'mount --bind fewer photos; exec python "$@"\' sh "$@"\n'
    )
    Path("python").chmod(0o755)
    words = [
        "data.path=photos",
        "train.batch_size=4",
        f"cluster.python={Path('python').absolute()}",
    ]
    reason = failure(*TWO_NODES, *words, expect=2)
    assert re.search(r"differ in the list of images: .* has 8 files .* has 7 files", reason)


@pytest.mark.parametrize("image", [".sif", ".tar"], indirect=True)
def test_the_doctor_measures_and_tunes(cluster, image):
    words = ["cluster.nodes=2", "train.device=cpu", f"container.image={image}", "--tune"]
    output = hpc("doctor", *words, env={"NCCL_P2P_DISABLE": "1"})
    assert float(re.search(r"all-reduce +ok +([\d.]+) GB/s", output)[1]) > 0
    assert re.search(rf"reads on {cluster.nodes[1]} +ok", output)
    assert re.search(r"NCCL_SOCKET_IFNAME +set +=eth0 +it reaches rank 0", output)
    assert re.search(r"warning +NCCL_P2P_DISABLE=1.* Unset it", output)
    assert re.search(r"tuning +ok .*GLOO_SOCKET_IFNAME=eth0: [\d.]+ GB/s", output)
    assert "nccl:\n  env:" in output


def test_the_doctor_puts_a_fix_beside_a_failure(cluster):
    assert re.search(
        r"(?s)login node +FAILED .*invalid partition.*Its partitions",
        hpc("doctor", "cluster.partition=x", expect=2),
    )
    assert re.search(r"job +FAILED .*no GPU is usable.* train.device=cpu", hpc("doctor", expect=1))
