import os
import re
import tomllib
from pathlib import Path

import pytest

from hpc.commands import image
from hpc.errors import InputError
from hpc.node import container, definition
from hpc.settings import recipe
from hpc.settings.config import ContainerConfig
from tests.driver import ROOT, hpc, run


def test_a_symlinked_folder_is_shown_under_both_names(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    shown = container.mounts(ContainerConfig(), [tmp_path / "link", tmp_path / "real/inner"], {})
    ours = {(m.source.name, m.destination.name) for m in shown if tmp_path in m.source.parents}
    assert not [mount for mount in shown if mount.destination.is_relative_to("/dev")]
    assert ours == {("real", "real"), ("real", "link")}


def test_links_inside_the_data_lead_to_more_folders(tmp_path):
    for name in ("all/cat", "all/dog", "subset/cat", "subset/dog", "far/bird"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("cat", "dog"):
        (tmp_path / f"all/{name}/1.jpg").touch()
        (tmp_path / f"subset/{name}/1.jpg").symlink_to(f"../../all/{name}/1.jpg")
    (tmp_path / "subset/bird").symlink_to(tmp_path / "far/bird")
    found = {path.resolve() for path in container.link_targets(tmp_path / "subset")}
    assert found == {tmp_path / "all", tmp_path / "far/bird"}


def test_an_address_is_pulled_once(tmp_path, monkeypatch):
    runtime = tmp_path / "apptainer"  # A stand-in, since no registry can be reached.
    runtime.write_text('#!/bin/sh\necho "$4" >>pulls\necho image >"$3"\n')
    runtime.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "login-nodes-own-disk"))
    monkeypatch.setenv("SIMCLR_HPC_CACHE", str(tmp_path / "cache"))
    settings = recipe.load("simclr.yaml", ["container.image=docker://lab/simclr:1"])
    first, second = (container.with_local_image(settings).container.image for _ in range(2))
    assert (first, first.parent.parent) == (second, tmp_path / "cache")
    assert (first.read_text(), Path("pulls").read_text()) == ("image\n", "docker://lab/simclr:1\n")


def test_the_build_keeps_torch_and_dali_on_one_cuda():
    for cuda, build in (("12", "cu126"), ("13", "cu130")):
        arguments = image.build_arguments("docker://debian:bookworm-slim", cuda, None)
        assert (arguments["BOOTSTRAP"], arguments["BASE"]) == ("docker", "debian:bookworm-slim")
        assert (arguments["CUDA"], arguments["TORCH_INDEX"][-5:]) == (cuda, build)
    with pytest.raises(InputError, match="neither a file"):
        image.build_arguments("debian", "12", None)


def test_the_image_gets_every_dependency_and_every_extra_at_a_pinned_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lists = [project["dependencies"], *(extras[name] for name in extras.keys() - {"all", "dev"})]
    wanted = {re.split("[<>=;[]", line)[0] for lines in lists for line in lines}
    text = (ROOT / "containers/simclr.def").read_text()
    assert wanted - {*re.findall(r"([a-z0-9-]+)==[0-9.]+", text)} == set()

    arguments = image.build_arguments("docker://debian:bookworm-slim", "12", None)
    script = definition.Definition(ROOT / "containers/simclr.def", arguments).script
    hpc("copy", "simclr.def")
    for built in (script, Path("simclr.def").read_text()):
        choice, words = re.search(r"(?s)(packages=.*?)/opt.*\$torch \$dali (\S*)", built).groups()
        for machine, no_wheel in {"x86_64": [], "aarch64": ["cykooz-resizer"]}.items():
            installed = run(["sh", "-c", f"uname() {{ echo {machine}; }}; {choice} echo {words}"])
            elsewhere = {"torch", "torchvision", "nvidia-dali-cuda120", *no_wheel}
            assert {*installed.split()} == wanted - elsewhere
