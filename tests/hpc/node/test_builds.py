"""Which image serves which GPU, for hardware that this machine lacks."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hpc.commands import doctor
from hpc.errors import Problem
from hpc.node import builds
from hpc.settings import recipe
from hpc.state import diagnosis
from train.distributed import device

V100, T4, L40, H100, B200, B300, RTX_5090 = (
    (7, 0), (7, 5), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0),
)  # fmt: skip


def test_the_builds_serve_the_gpus_that_torch_says_they_do():
    released = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {})
    if "12.6" not in released:
        pytest.skip("this torch is not the image's")
    for cuda, version in ((12, "12.6"), (13, "13.0")):
        theirs, ours = released[version]["x86_64"], builds.BUILDS[cuda].built_for
        assert {*ours} == {f"sm_{number}" for number in theirs}
        for gpu in ((3, 7), (6, 1), V100, T4, (8, 0), (8, 6), L40, H100, B200, B300, RTX_5090):
            number = 10 * gpu[0] + gpu[1]
            runs = any(number in torch.cuda.DEVICE_REQUIREMENT[each] for each in theirs)
            assert builds.has_kernels(ours, gpu) == runs, (cuda, gpu)


@pytest.mark.parametrize(
    ("built_for", "served"),
    [
        ("compute_90", [H100, B200, B300, RTX_5090]),
        ("compute_90a", [H100]),
        ("sm_100", [B200, B300]),
        ("sm_100a", [B200]),
        ("compute_100f", [B200, B300]),
    ],
)
def test_ptx_runs_on_later_gpus_unless_its_suffix_ties_it_down(built_for, served):
    gpus = [L40, H100, B200, B300, RTX_5090]
    assert [gpu for gpu in gpus if builds.has_kernels([built_for], gpu)] == served


@pytest.fixture
def start_on(monkeypatch):
    """Bind a rank to a made-up GPU and driver, with the torch of one of the builds."""

    def start(cuda, capability, driver):
        build, (major, minor) = builds.BUILDS[cuda], capability
        gpu = SimpleNamespace(name="Card", major=major, minor=minor, uuid="0", total_memory=1)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setattr(torch.version, "cuda", f"{cuda}.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver >= build.least_driver)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(build.built_for))
        monkeypatch.setattr(device, "_driver_version", lambda: driver)
        monkeypatch.setattr(device, "_attribute", lambda _, n: {75: major, 76: minor}.get(n, 0))
        Path("my image.sqsh").touch()
        settings = recipe.load("simclr.yaml", ["container.image=my image.sqsh"])
        return device.bind(settings, device.Place())

    return start


@pytest.mark.parametrize(
    ("cuda", "gpu", "driver", "right_cuda", "newer_driver"),
    [
        (12, B200, 580, 13, None),
        (12, RTX_5090, 570, 13, 580),
        (13, B200, 570, 13, 580),
        (13, V100, 580, 12, None),
        (13, V100, 535, 12, None),
        (13, H100, 550, 12, None),
        (12, T4, 470, 12, 525),
    ],
)
def test_a_gpu_that_the_image_cannot_serve_is_told_in_one_line_whose_advice_works(
    start_on, cuda, gpu, driver, right_cuda, newer_driver
):
    with pytest.raises(Problem) as raised:
        start_on(cuda, gpu, driver)
    (line,) = str(raised.value).splitlines()
    command = f"python -m hpc image 'my image-cuda{right_cuda}.sqsh' --cuda {right_cuda}"
    assert line.endswith(command)
    assert re.findall(r"driver (\d+) or later", line) == [str(newer_driver)] * bool(newer_driver)
    assert start_on(right_cuda, gpu, newer_driver or driver).name == "Card"

    # The supervisor takes the line from the log, and the doctor puts the command in its column.
    reason = diagnosis.diagnose(f"error: {line}\n", raised.value.exit_status).text
    assert doctor._cause_and_fix(reason)[1].endswith(command)


def test_no_image_is_offered_for_a_gpu_that_none_serves(start_on):
    with pytest.raises(Problem, match=r"3\.7\. No build of the image has kernels"):
        start_on(12, (3, 7), 525)
