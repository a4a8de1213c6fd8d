import torch
import torch.distributed as dist

from tests import forked
from train.distributed import batchnorm


def _copy_every_second_value():
    dist.init_process_group("gloo")
    model = torch.nn.Module()
    model.register_buffer("strided", (torch.arange(8.0) + 100 * dist.get_rank())[::2])
    batchnorm.copy_buffers_of_rank_zero(model)
    assert model.strided.tolist() == [0, 2, 4, 6]


def test_a_buffer_that_is_not_contiguous_is_copied_too():
    forked.call(_copy_every_second_value, ranks=2)
