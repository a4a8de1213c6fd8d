import pytest

from hpc.scheduler import gpu_types, partitions
from hpc.settings import recipe

SINFO = """\
a1|big*|1-00:00:00|64|500000|gpu:h100:8(S:0-1)
b1|mixed|1-00:00:00|64|500000|gpu:nvidia_l40s:2,gpu:a100_40gb:2
c1|plain|1-00:00:00|64|500000|gpu:4
c2|plain|1-00:00:00|64|500000|gpu:t4:4
"""


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("", [80]),
        ("cluster.partition=mixed", [40, 48]),
        ("cluster.partition=plain", []),
        ("cluster.partition=plain cluster.sbatch.gres=gpu:t4:1", [16]),
        ("cluster.sbatch.gpus-per-node=a100:1", [40, 80]),
        ("cluster.sbatch.gres=gpu:a100_3g.20gb:1", [20]),
        ("cluster.constraint=a100&80gb", [80]),
        ("cluster.constraint=l4|a40", [24, 48]),
        ("cluster.partition=plain cluster.constraint=t4|next", []),
    ],
)
def test_the_gpus_memory_comes_from_the_recipe_or_the_partition(words, sizes, monkeypatch):
    monkeypatch.setattr(partitions, "nodes", lambda: partitions.parse(SINFO))
    settings = recipe.load("simclr.yaml", ["cluster.launcher=slurm", *words.split()])
    assert gpu_types.sizes_for(settings.cluster) == sizes


def test_the_peak_goes_by_the_name_that_cuda_gives():
    peaks = {
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA A100-SXM4-40GB": 312,
        "NVIDIA A100-SXM4-40GB MIG 3g.20gb": None,
        "NVIDIA L40S": 362,
        "NVIDIA RTX A4000": None,
    }
    assert {name: gpu_types.peak_tflop_per_s(name) for name in peaks} == peaks
