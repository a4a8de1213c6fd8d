"""The decisions that a rank makes before it trains, for hardware that this machine may lack."""

from dataclasses import replace

import pytest
import torch

from hpc.errors import InputError
from hpc.settings import recipe
from train.distributed import device, handshake
from train.distributed.device import Bound
from train.distributed.handshake import Card


@pytest.mark.parametrize(
    ("overrides", "env", "has_driver", "wanted"),
    [
        ([], {}, False, False),
        ([], {}, True, True),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, True, False),
        ([], {"SLURM_JOB_ID": "1"}, True, False),
        ([], {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0"}, False, True),
        (["cluster.gpus_per_node=2"], {}, False, True),
        (
            ["cluster.gpus_per_node=2", "train.device=cpu"],
            {"CUDA_VISIBLE_DEVICES": "0"},
            True,
            False,
        ),
    ],
)
def test_a_gpu_is_wanted_when_one_was_asked_for_or_is_there(overrides, env, has_driver, wanted):
    settings = recipe.load("simclr.yaml", overrides)
    assert device.wants_gpu(settings, env, has_driver=has_driver) is wanted


def test_precision_follows_the_card():
    old = Bound(device=torch.device("cuda", 0), name="V100")
    assert device.choose_precision("auto", replace(old, native_bf16=True)) == torch.bfloat16
    assert device.choose_precision("auto", old) == torch.float16
    assert device.choose_precision("auto", Bound(device=torch.device("cpu"))) == torch.float32
    with pytest.raises(InputError, match="V100 only emulates"):
        device.choose_precision("bf16", old)


def card(rank, **changes):
    usual = {"host": "a", "pid": 1, "device": "cuda:0", "gpu": f"GPU-{rank}", "machine": "m"}
    usual |= {"cpus": [0], "shm": 1, "master": None, "attempt": None, "same": {"torch": "2.14"}}
    return Card(rank=rank, **(usual | changes))


def test_two_ranks_on_one_gpu_are_both_named():
    with pytest.raises(InputError, match="rank 0 on a and rank 2 on a have the same GPU"):
        handshake.check([card(0), card(1), card(2, gpu="GPU-0")])


def test_a_private_dev_shm_is_warned_about_only_within_a_node():
    assert handshake.check([card(0), card(1, host="b", shm=2)]) == []
    assert "their own /dev/shm" in handshake.check([card(0), card(1, shm=2)])[0]


def test_the_masters_address_is_read_or_refused():
    assert handshake.master_of("tcp://[::1]:5", {}) == ("::1", 5)
    assert handshake.master_of("env://", {"MASTER_ADDR": "a", "MASTER_PORT": "6"}) == ("a", 6)
    for url in ("env://", "tcp://a", "a:5"):
        with pytest.raises(InputError, match="rendezvous"):
            handshake.master_of(url, {})
