"""What every method promises, a user's own included."""

import functools
import json
from pathlib import Path

import pytest
import torch

from hpc.errors import InputError
from hpc.settings import recipe
from tests import forked
from tests.driver import DISTILL, STOP_AT_FOUR, blocks, checkpoint, hpc, losses, metrics
from tests.train.methods import steps
from train import methods
from train.settings.config import METHODS

pytestmark = pytest.mark.slow

RECIPES = {name: [f"{name}.yaml"] for name in METHODS}
RECIPES["supervised"] = ["simclr.yaml", "train.objective=supervised"]
RECIPES["distill"] = DISTILL
RECIPES["anchored"] = ["simclr.yaml", "train={anchor: 9, last_blocks: 2}"]
RECIPES["anchored"] += ["model={backbone: vit, patch_size: 7, vit_width: 48, vit_depth: 3}"]
RECIPES["own"] = ["simclr.yaml", "train.objective=mine:Idea", "run.code=mine.py", "method.band=0.3"]
# The prototypes thaw during the run, and the ViTs draw drop-path.
RECIPES["swav"] += ["method.frozen_steps=1"]
RECIPES["dino"] += ["method.frozen_epochs=0.002"]
RECIPES["dinov2"] += ["method.frozen_epochs=0.002", "model.drop_path=0.3", "model.vit_depth=2"]
RECIPES["mae"] += ["model.drop_path=0.3", "model.vit_depth=2"]
EACH_METHOD = pytest.mark.parametrize("name", RECIPES)

SMALL = ["train.batch_size=11", "train.device=cpu", "eval.enabled=false", "train.steps=6"]
SMALL += ["optim.warmup_epochs=0", "log={report: false, trackers: []}"]
IN_FP64 = [*SMALL, "train.precision=fp64"]


@pytest.fixture(autouse=True)
def _the_example_from_the_docs():
    Path("mine.py").write_text(blocks("guides/extending.md", "python")[0])


def last_checkpoint(run):
    state = checkpoint(run, 6)
    return state["model"], state["optimizer"]


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    """Return a function that gives the folder of a method's run, which is trained only once."""

    @functools.cache
    def train(name):
        folder = tmp_path_factory.mktemp(name) / "run"
        forked.hpc("train", *RECIPES[name], *IN_FP64, f"run.dir={folder}")
        return folder

    return train


@pytest.mark.parametrize("name", METHODS)
def test_the_losses_are_the_recorded_ones(name, on_one_rank, pytestconfig):
    """After a change that is meant to move them, record them again with --record-losses.

    No tolerance could allow for other pixels: if one in 10,000 rounds the other way, the sixth
    loss moves by several percent. These recipes do not blur, and OpenCV gives the same pixels for
    them from SSE to AVX-512. The first weights are drawn in fp32, and are the same from AVX2 on.
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this kind of CPU rounds the first weights differently")
    file = Path(__file__).with_name("losses.json")
    recorded, found = json.loads(file.read_text()), losses(on_one_rank(name))
    if pytestconfig.getoption("--record-losses"):
        recorded[name] = [round(loss, 10) for loss in found]
        file.write_text(json.dumps(recorded, indent=1) + "\n")
    assert found == pytest.approx(recorded[name], rel=1e-6, abs=1e-6)


@EACH_METHOD
def test_three_ranks_train_as_one_and_a_resumed_run_is_identical(name, on_one_rank):
    words = ["train", *RECIPES[name], *IN_FP64]
    assert "warning" not in forked.hpc(*words, "run.dir=three", ranks=3)
    Path("one").symlink_to(on_one_rank(name))
    forked.hpc(*words, "run.dir=resumed", prelude=STOP_AT_FOUR, expect=75)
    assert "Going on from step 4" in forked.hpc(*words, "run.dir=resumed")
    assert losses("three") == pytest.approx(losses("one"), rel=0, abs=1e-8)
    assert losses("resumed") == losses("one")
    torch.testing.assert_close(
        last_checkpoint("three")[0], last_checkpoint("one")[0], rtol=0, atol=1e-8
    )
    torch.testing.assert_close(last_checkpoint("resumed"), last_checkpoint("one"), rtol=0, atol=0)
    assert {"effective_rank", "feature_spread"} <= set(metrics("one")[-1])


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    """Return a function that gives every method's results with some settings, computed once."""
    folder, done = tmp_path_factory.mktemp("steps"), {}

    def results(*more, ranks=1, nodes=1):
        if (more, ranks) not in done:
            # AdamW keeps its count of steps on the host, where reading it is no wait.
            words = [*IN_FP64, "optim.name=lars", "train.clip_norm=1", *more]
            forked.call(steps.take, RECIPES, words, folder / "out.pt", ranks=ranks, nodes=nodes)
            done[more, ranks] = torch.load(folder / "out.pt")
        return done[more, ranks]

    return results


def assert_alike(found, expected, tolerance=1e-9):
    for key in ("losses", "model"):
        torch.testing.assert_close(found[key], expected[key], rtol=0, atol=tolerance)


@EACH_METHOD
def test_with_batch_norm_frozen_chunks_on_three_ranks_train_as_the_whole_batch(name, two_steps):
    chunked = two_steps("train.batch_norm=frozen", "train.chunk_size=4", ranks=3)[name]
    assert_alike(chunked, two_steps("train.batch_norm=frozen")[name])
    assert chunked["waits"] == []


@EACH_METHOD
@pytest.mark.parametrize(
    ("words", "ranks", "nodes"),
    [
        (["train.shard=all", "train.recompute=true"], 2, 1),
        (["train.shard=all"], 3, 1),
        (["train.shard=node"], 4, 2),
    ],
    ids=["2 recomputed", "3", "2x2"],
)
def test_sharded_ranks_train_as_one(name, words, ranks, nodes, two_steps):
    sharded = two_steps(*words, ranks=ranks, nodes=nodes)[name]
    assert_alike(sharded, two_steps()[name])
    assert (sharded["waits"], sharded["share held"] < 0.6) == ([], True)


@EACH_METHOD
@pytest.mark.long
def test_it_compiles_once_and_whole_and_trains_the_same(name, two_steps):
    compiled = two_steps("train.compile=true")[name]
    assert (compiled["compiled"], compiled["later graphs"], compiled["breaks"]) == (True, 0, [])
    assert_alike(compiled, two_steps()[name])


@EACH_METHOD
def test_bf16_only_rounds_the_loss_and_waits_for_nothing(name, two_steps):
    rounded, exact = two_steps("train.precision=bf16")[name], two_steps()[name]["losses"].tolist()
    assert rounded["losses"].tolist() == pytest.approx(exact, rel=0.03, abs=0.03)
    assert rounded["losses"].tolist() != pytest.approx(exact, abs=1e-6)
    assert rounded["waits"] == []


def test_a_step_that_fp16_skips_moves_no_teacher_and_no_centre():
    overflow = """
import functools, torch
torch.amp.GradScaler = functools.partial(torch.amp.GradScaler, init_scale=2.0**100)
"""
    words = ["train", "dino.yaml", *SMALL, "train.precision=fp16"]
    forked.hpc(*words, "run.dir=skipped", prelude=overflow)
    assert not last_checkpoint("skipped")[0]["centre"].any()
    forked.hpc(*words, "run.dir=taken", prelude=overflow.replace("**100", "**0"))
    assert last_checkpoint("taken")[0]["centre"].any()


ODD = """
import copy, torch
from train.methods import Method, encode

class Odd(Method):
    def __init__(self, recipe, classes):
        super().__init__(recipe, classes)
        self.unused = torch.nn.Linear(2, 2)
        self.only_in_the_loss = torch.nn.Parameter(torch.ones(self.width))
        self.scalar = torch.nn.Parameter(torch.tensor(1.0))
        self.average = copy.deepcopy(self.encoder).requires_grad_(False)
        # Each first weight depends on all the rows of an earlier one.
        self.first, self.second = torch.nn.Linear(80, 80), torch.nn.Linear(80, 80)
        self.second.weight.data.copy_(self.first.weight.T / self.first.weight.norm())

    def forward(self, batch):
        features = encode(self.encoder, batch.views) + encode(self.average, batch.views)
        return {"features": features + NOISE}

    def loss(self, outputs, labels, step):
        weighed = outputs["features"] * self.only_in_the_loss * self.scalar
        return {"loss": step.mean((weighed - 1) ** 2)}

    def after_step(self, outputs, step):
        for own, theirs in zip(self.average.parameters(), self.encoder.parameters()):
            own.data = (own.data + theirs.data) / 2
        self.only_in_the_loss /= self.only_in_the_loss.std() + 1
"""


@pytest.mark.parametrize(
    "more", ["train.clip_norm=0.1", "train.chunk_size=4", "train.freeze_encoder=true"]
)
def test_a_method_may_do_what_it_likes_with_its_parameters(more):
    Path("mine.py").write_text(ODD.replace("NOISE", "0"))
    words = ["train", "simclr.yaml", "train.objective=mine:Odd", "run.code=mine.py", *IN_FP64]
    words += ["model={backbone: vit, vit_depth: 2, vit_width: 48, patch_size: 7}", more]
    words += ["optim={name: sgd, weight_decay: 0.1}"]
    forked.hpc(*words, "run.dir=one")
    one = last_checkpoint("one")[0]
    assert (one["only_in_the_loss"].std() > 0, one["scalar"] != 1) == (True, True)
    for shard in ("false", "all"):
        forked.hpc(*words, f"train.shard={shard}", f"run.dir=by-{shard}", ranks=2)
        torch.testing.assert_close(last_checkpoint(f"by-{shard}")[0], one, rtol=0, atol=1e-8)


def test_random_numbers_that_depend_on_the_rank_are_warned_of():
    Path("mine.py").write_text(ODD.replace("NOISE", "torch.rand(1)"))
    words = ["train", "simclr.yaml", "train.objective=mine:Odd", "run.code=mine.py", *SMALL]
    assert "numbers that belong to no image" in forked.hpc(*words, ranks=2)


def test_the_docs_example_is_submitted_exported_without_its_teacher_and_kept_from_changes():
    words = ["submit", *RECIPES["own"], *SMALL, "cluster.launcher=local", "run.dir=run"]
    assert len(Path("mine.py").read_text().splitlines()) < 40
    assert "Did you mean method.band?" in hpc(*words, "method.bend=1", "--dry-run", expect=2)
    hpc(*words, "cluster.tasks_per_node=1")
    output = hpc("submit", "run", "method.momentum=0.5", expect=2)
    assert "method.momentum was unset and is now 0.5" in output
    Path("mine.py").unlink()
    forked.hpc("export", "run", "--out=encoder.pt")
    built = {}
    exec("\n".join(json.loads(Path("encoder.pt.json").read_text())["build"]), built)
    built["model"].load_state_dict(torch.load("encoder.pt"))
    assert torch.equal(
        built["model"][0].weight, last_checkpoint("run")[0]["encoder.0.weight"].float()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("byol method.momentum=2", "method.momentum is 2, but must be from 0 to 1"),
        ("byol method.momentum=high", 'method.momentum is "high", but must be a number'),
        ("simclr method.momentum=1", "simclr has no keys"),
        ("dinov2 method.mask_ratio=[0.5,0.1]", "method.mask_ratio needs"),
        ("simclr train.objective=dyno", "Did you mean dino"),
        ("simclr train.objective=mine:Teacher run.code=mine.py", "no subclass"),
        ("dino train.objective=byol method={}", "method.prototypes is not a recipe key"),
        ("byol views.groups.small.size=8", "would not use views.groups"),
        ("byol model.head_layers=0", "needs a head"),
        ("simclr train.objective=mine:Method run.code=mine.py", "must define forward and loss"),
        ("byol views.count=3", "takes 2"),
        ("mae model.backbone=resnet18", "needs a plain vision transformer"),
        ("dinov2 views.groups.local.size=16", "patches of 7 pixels don't fill"),
        ("dino views.groups.local.sise=16", "Did you mean views.groups.local.size"),
        ("dino views.blur_probability=[1,0] views.groups.local.count=3", "has 2 values, for 3"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(InputError, match=message):
        methods.build(recipe.load(words.split()[0], words.split()[1:]))


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"supervised", "distill"}))
def test_the_published_recipe_builds(name):
    with torch.device("meta"):
        method = methods.build(recipe.load(f"{name}-imagenet.yaml", ["data.path=demo"]))
    millions = sum(parameter.numel() for parameter in method.encoder.parameters()) / 1e6
    # The sizes that the papers give for ResNet-50 without its classifier, ViT-S, ViT-B and ViT-L.
    expected = {"dino": 21.7, "lejepa": 304, "mae": 86, "dinov2": 304}.get(name, 23.5)
    assert (method.recipe.train.objective, millions) == (name, pytest.approx(expected, rel=0.01))
