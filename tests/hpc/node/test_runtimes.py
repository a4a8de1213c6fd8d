"""The command lines of each runtime. Apptainer and Podman also run, in the cluster tests."""

import getpass
import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from hpc import catalog
from hpc.commands.image import build_arguments
from hpc.errors import InputError
from hpc.node import gpus, runtimes
from hpc.node.definition import Definition
from hpc.node.runtimes import Container, Mount, apptainer, enroot, singularity
from hpc.scheduler import ranks
from hpc.settings.values import Address
from tests.driver import hpc

SMALL = Container(image=Path("/i.sqsh"), program=["python3", "-V"], mounts=[], variables={})
DEFINITION = Definition(
    catalog.shipped("containers") / "simclr.def",
    build_arguments("docker://debian:bookworm-slim", "13", None),
)


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    def put(*names):
        for name in names:
            (tmp_path / name).touch(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return put


@pytest.mark.parametrize(
    ("there", "image", "chosen"),
    [
        ("podman singularity apptainer", Path("a.sif"), "apptainer"),
        ("podman singularity", Path("sandbox"), "singularity"),
        ("apptainer enroot", Path("a.sqsh"), "enroot"),
        ("apptainer", Path("a.sqsh"), "apptainer"),
        ("apptainer podman", Path("a.tar"), "podman"),
        ("podman enroot", Address("docker://a"), "enroot"),
    ],
)
def test_auto_takes_the_runtime_that_is_there_and_suits_the_image(on_path, there, image, chosen):
    on_path(*there.split())
    assert runtimes.choose("auto", image) == chosen


def test_a_missing_runtime_is_named_beside_the_one_that_is_there(on_path):
    on_path("enroot")
    with pytest.raises(InputError, match=r"(?s)podman is not on PATH.*hpc image simclr.sqsh"):
        runtimes.choose("podman", Path("a.tar"))


@pytest.mark.parametrize("name", ["apptainer", "singularity"])
def test_only_the_jobs_variables_go_in(name):
    prefix = f"{name.upper()}ENV_"
    host = {"CC": "icc", "NCCL_NET": "AWS Libfabric", "OPENBLAS_CORETYPE": "Haswell"}
    host |= {"FI_A": "host's", f"{prefix}FI_A": "exported", f"{prefix}RANK": "7"}
    container = replace(SMALL, variables=runtimes.variables_inside(host, {"RANK": "1"}))
    env = runtimes.named(name).start(container, host).env
    assert {k.removeprefix(prefix): v for k, v in env.items() if k.startswith(prefix)} == {
        "NCCL_NET": "AWS Libfabric",
        "OPENBLAS_CORETYPE": "Haswell",
        "FI_A": "exported",
        "RANK": "1",
        "PYTHONNOUSERSITE": "1",
    }


def test_enroot_gets_fstab_entries_its_gpu_hook_and_no_token_on_its_command_line(tmp_path):
    container = replace(
        SMALL,
        mounts=[Mount(Path("/my data"), Path("/data"), read_only=True)],
        variables={"HF_TOKEN": "secret", "LD_LIBRARY_PATH": "/opt/lib"},
        gpus="nvidia",
    )
    host = {"HOME": "/no/home", "XDG_RUNTIME_DIR": str(tmp_path), "ENROOT_LOGIN_SHELL": "yes"}
    program = enroot.start(container, host)
    assert program.command == [
        *("enroot", "start", "--env=HF_TOKEN", "--env=LD_LIBRARY_PATH=/opt/lib"),
        *("--env=NVIDIA_VISIBLE_DEVICES", "--env=NVIDIA_DRIVER_CAPABILITIES"),
        *(r"--mount=/my\040data:/data:none:x-create=auto,rbind,ro", "--", "/i.sqsh"),
        *("sh", "-c", 'cd "$0" && exec "$@"', str(Path.cwd()), "python3", "-V"),
    ]
    assert program.env == host | {
        "ENROOT_LOGIN_SHELL": "no",
        "HF_TOKEN": "secret",
        "NVIDIA_VISIBLE_DEVICES": "all",
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video",
    }


@pytest.mark.parametrize("inherited", [{}, {"XDG_RUNTIME_DIR": "/run/user/of-the-login-node"}])
def test_enroot_gets_the_home_folder_and_a_folder_to_work_in(tmp_path, inherited):
    container = replace(SMALL, scratch=Path("/scratch"))
    program = enroot.start(container, {"HOME": str(tmp_path), **inherited})
    assert program.command[2:4] == [
        f"--env=HOME={tmp_path}",
        f"--mount={tmp_path}:{tmp_path}:none:x-create=auto,rbind",
    ]
    assert program.env["XDG_RUNTIME_DIR"] == "/scratch"


@pytest.mark.parametrize(
    "change",
    [
        {"variables": {"A": "'b'"}},
        {"variables": {"A": "b\nc"}},
        {"mounts": [Mount(*[Path("/a:b")] * 2)]},
    ],
)
def test_what_enroot_would_garble_is_refused(change):
    with pytest.raises(InputError, match="enroot"):
        enroot.start(replace(SMALL, **change), {})


def test_enroot_marks_the_end_of_a_registrys_name():
    for given, wanted in (("lab/x:1", "lab/x:1"), ("example.org/lab/x:1", "example.org#lab/x:1")):
        (line,) = enroot.pull(f"docker://{given}", Path("out"))
        assert line[-1] == f"docker://{wanted}"


def test_every_runtime_builds_from_the_one_definition(on_path):
    assert "{{" not in DEFINITION.script
    assert "case 13 in" in DEFINITION.script
    assert DEFINITION.script.index("install pip==") < DEFINITION.script.index("install $torch")
    assert DEFINITION.environment["PATH"].startswith("/opt/venv/bin:/usr/local/sbin:")
    on_path("enroot")
    output = hpc("image", "out.sqsh", "--dry-run", "--cuda=13")
    words = shlex.split(output)
    steps = [words[n + 1] for n, word in enumerate(words) if word == "enroot"]
    assert steps == ["import", "create", "start", "export", "remove"]
    assert any(word.startswith(DEFINITION.script) for word in words)


def test_apptainer_gets_a_requirement_with_a_comma_as_one_build_argument():
    arguments = build_arguments("docker://debian", "12", None, ["a>=1,<2", "b[x,y]"])
    (line,) = apptainer.build(replace(DEFINITION, arguments=arguments), Path("a.sif"), [], Path())
    assert line[-4:-2] == ["--build-arg", '"EXTRA=a>=1,<2 b[x,y]"']


@pytest.mark.parametrize(
    ("subuid", "proot", "fakeroot"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_singularity_is_asked_for_fakeroot_only_if_that_is_the_way(
    on_path, monkeypatch, subuid, proot, fakeroot
):
    on_path(*["proot"] * proot)
    Path("subuid").write_text(f"{getpass.getuser() if subuid else 'other'}:100000:65536\n")
    monkeypatch.setattr(singularity, "SUBUID", Path("subuid"))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    (line,) = singularity.build(DEFINITION, Path("out.sif"), [], Path())
    assert (line[0], "--fakeroot" in line) == ("singularity", fakeroot)


def test_on_amds_gpus_each_rank_gets_one_of_those_that_rocr_shows(tmp_path):
    (tmp_path / "kfd").touch()
    names = ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    env = gpus.as_cuda_sees_them(dict.fromkeys(names, "4,5"), gpus.vendor(tmp_path))
    assert env == {"ROCR_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert ranks.choose_gpu(ranks.Place(local_rank=1, tasks_on_node=2), env, 2).ordinal == 1
    assert "--rocm" in apptainer.start(replace(SMALL, gpus="amd"), {}).command
    assert gpus.as_cuda_sees_them(dict.fromkeys(names, "4,5"), "nvidia")[names[1]] == "4,5"


def test_on_amds_gpus_the_views_are_rendered_on_the_host(monkeypatch):
    import torch

    from pipelines.rendering.backends import choose_backend

    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert choose_backend("auto", torch.device("cuda")) == "opencv"
