import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hpc.errors import InputError
from hpc.settings import recipe
from hpc.settings.config import slurm_seconds
from tests.driver import ROOT


def load(text, *overrides):
    Path("mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return recipe.load("mine.yaml", overrides)


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("time", "12:00:00", "12:00:00"),
        ("time", "10:30", "10:30"),
        ("time", "010", "010"),
        ("account", "0123", "0123"),
        ("account", "1e5", "1e5"),
        ("account", "12_345", "12_345"),
        ("constraint", "1.10", "1.10"),
        ("qos", "2024-01-05", "2024-01-05"),
        ("qos", "on", "on"),
        ("partition", "no", "no"),
        ("partition", "[a100, no]", "a100,no"),
        ("partition", "a100, h100", "a100,h100"),
        ("partition", "None", None),
        ("nodes", "010", 10),
        ("nodes", "2-8", "2-8"),
        ("mem_gb", "1e2", 100.0),
    ],
)
def test_yaml_guesses_never_change_a_slurm_setting(key, text, meant):
    assert getattr(load(f"cluster:\n  {key}: {text}\n").cluster, key) == meant
    assert getattr(load("", f"cluster.{key}={text}").cluster, key) == meant


def test_numbers_and_booleans_are_read_as_people_write_them():
    loaded = load("optim: {lr: 3e-4}\ntrain: {steps: 1e3, batch_size: 4_096, deterministic: Yes}")
    assert (loaded.optim.lr, loaded.train.steps, loaded.train.batch_size) == (0.0003, 1000, 4096)
    assert loaded.train.deterministic is True


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  epoch: 3",
            "line 2: train.epoch is not a recipe key. Did you mean train.epochs?",
        ),
        ("clustr:\n  nodes: 3", "line 1: clustr is not a recipe key. Did you mean cluster?"),
        ("train:\n  lr: 3", "Did you mean optim.lr?"),
        ("cluster:\n  gpus: 3", "Did you mean cluster.gpus_per_node?"),
        ("train:\n  epochs: many", 'line 2: train.epochs is "many", but must be a whole number'),
        ("train:\n  epochs: 2.5", "must be a whole number"),
        ("train:\n  epochs:", "train.epochs is empty"),
        ("train:\n  epochs: 0", "line 2: train.epochs is 0, but must be at least 1"),
        ("train:\n  epochs: ???", "it must be given"),
        ("optim:\n  lr: 0,1", "must be a number"),
        ("optim:\n  lr: .nan", "must be a number"),
        ("optim:\n  lr: nan", 'is "nan", but must be a number above 0.'),
        ("optim:\n  momentum: 2", "optim.momentum is 2, but must be from 0 to 0.9999."),
        ("views:\n  std: [0.2, 0]", "views.std is 0, but must be above 0."),
        ("views:\n  blur_probability: [1, 2]", "is 2, but must be from 0 to 1."),
        ("views:\n  groups: {a: {size: 2}}", "views.groups.a.size is 2, but must be from 8 to"),
        ("log:\n  trackers: wand", "Did you mean wandb?"),
        ("run:\n  dir: ''", "must be a path"),
        ("optim:\n  name: adam", "Did you mean adamw?"),
        ("cluster:\n  mem_gb: 64G", "must be a number"),
        ("cluster:\n  nodes: 8-2", "or a range such as 2-8"),
        ("cluster:\n  time: 2h", "hours:minutes:seconds"),
        ("cluster: {time: 1, warn_s: 60}", "leaves nothing of cluster.time"),
        ('cluster:\n  qos: "a\\n#SBATCH --x"', "must be on one line"),
        ("cluster:\n  qos: \u201chigh\u201d", "typographic quotes"),
        ("cluster: {gpus_per_node: 4, tasks_per_node: 2}", "one task for each of the 4 GPUs"),
        ("nccl:\n  env: {NCCL_IB_DISABLE: true}", "which NCCL reads as 0"),
        ("views:\n  crop_area: [0.5]", "a list of 2"),
        ("run:\n  command: python train.py", "must be a list"),
        ("cluster:\n  setup:\n    - echo a: b", "in quotes"),
        ("train:\n  epochs:3", "with a space after the colon"),
        ("train:\n\tepochs: 3", "Use spaces, not tabs"),
        ("log: {every_steps: 1}\nlog: {}", "line 2: log is set twice"),
        ("log: {every_steps: 1}\nlog.every_steps: 2", "log.every_steps is set twice"),
        ("run:\n  name: !!python/name:os.system x", "YAML tag"),
        ("data:\n  path: $NOT_SET_ANYWHERE/x", "uses $NOT_SET_ANYWHERE, which is not set"),
        ("run:\n  name: ${run.name}", "can't be resolved"),
        ("extends: mine.yaml", "goes round in a circle"),
        ("extends: simclr.yml", "Did you mean simclr.yaml?"),
        ("run: &a\n  <<: *a", "includes itself"),
        ("run: " + "[" * 5000, "nested too deeply"),
        ("#" * 300_000, "too large"),
        ("format_version: 2", "Upgrade"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_refused_with_the_file_and_the_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        load(text)
    assert str(refusal.value).startswith("mine.yaml")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", " \t\n").encode(),
        lambda text: text.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").encode(),
        lambda text: f"---\n{text}---\n".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(encode):
    text = "run:\n  name: caf\xe9\ncluster:\n  time: 1:00:00\n  setup:\n    - module load a\n"
    assert load(encode(text)) == load(text)


@pytest.mark.parametrize(
    "content",
    ["caf\xe9".encode("cp1252"), "caf\xe9 ".encode() + b"\xe9", "\u732b".encode("shift-jis")],
    ids=["Windows-1252", "one stray byte", "Shift-JIS"],
)
def test_another_encoding_is_refused_and_never_garbled(content):
    with pytest.raises(InputError, match=r"mine\.yaml is not valid UTF-8"):
        load(b"run:\n  name: " + content)


def test_later_layers_win(monkeypatch):
    Path("site.yaml").write_text("cluster: {partition: site, account: site, qos: site, time: 1}")
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text(
        "extends: simclr\ncluster: {account: base, qos: base, time: 2}"
    )
    Path("sub/top.yaml").write_text("extends: base.yaml\ncluster: {qos: top, time: 3}")
    monkeypatch.setenv("SIMCLR_HPC_SITE", "site.yaml")
    loaded = recipe.load("sub/top.yaml", ["cluster.time=4"])
    cluster = loaded.cluster
    assert (cluster.partition, cluster.account, cluster.qos) == ("site", "base", "top")
    assert (cluster.time, loaded.model.backbone, loaded.run.name) == ("4", "convnet", "top")


def test_a_users_simclr_yaml_can_extend_the_bundled_one():
    Path("simclr.yaml").write_text("extends: simclr.yaml\ntrain: {epochs: 3}")
    loaded = recipe.load("simclr.yaml")
    assert (loaded.train.epochs, loaded.model.backbone) == (3, "convnet")


@pytest.mark.parametrize("file", sorted(ROOT.glob("slurm/sites/*.yaml")), ids=lambda f: f.stem)
def test_every_value_of_a_bundled_site_reaches_the_recipe(file):
    def leaves(tree, above=""):
        for key, value in tree.items():
            is_section = isinstance(value, dict)
            yield from leaves(value, f"{above}{key}.") if is_section else [(above + key, value)]

    def as_text(text):
        return dict(leaves(yaml.load(text, yaml.BaseLoader)))

    written = as_text(file.read_text())
    loaded = as_text(recipe.dump(recipe.load("simclr.yaml", [f"cluster.site={file.stem}"])))
    assert "cluster.gpus_per_node" in written
    for key, text in written.items():
        assert loaded.get(key) in (text, f"{text}.0"), key  # Some whole numbers are floats.


def test_variables_are_expanded_in_paths_and_left_alone_in_shell_lines(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/${me}")
    line = "export A=${B:-$(date)} $SCRATCH \\${x"
    loaded = load(
        "data: {path: $SCRATCH/a, val_path: '${SCRATCH}/$$b'}\n"
        "run: {name: 'b${train.batch_size}', dir: $UNSET/overridden}\n"
        f"cluster:\n  setup: ['{line}']",
        "run.dir=~/x",
    )
    assert loaded.data.path == Path("/scratch/${me}/a")
    assert loaded.data.val_path == Path("/scratch/${me}/$b")
    assert (loaded.run.name, loaded.run.dir) == ("b256", Path.home() / "x")
    assert loaded.cluster.setup == (line,)


@pytest.mark.slow
@given(st.text("${}\\'\"#:%, a\xe9\xa0\u201c~", min_size=1).map("x{}".format) | st.just("None"))
def test_a_stored_recipe_reads_back_the_same(text):
    quoted, path = json.dumps(text), json.dumps("/" + text.replace("$", "$$"))
    first = load(
        f"data: {{path: {path}}}\ncontainer: {{env: {{A: {quoted}}}}}\n"
        f"cluster: {{setup: [{quoted}], account: {json.dumps(text.replace('${', '$${'))}}}"
    )
    assert (first.cluster.setup, first.container.env) == ((text,), {"A": text})
    assert (first.cluster.account, first.data.path) == (text, Path("/" + text))
    assert load(recipe.dump(first)) == first
    keys = ["data.path=a", "container.env.A=a", "cluster={setup: a, account: a}"]
    again = load("{}", *recipe.resolved_overrides(first, keys))
    assert (again.data, again.cluster.account) == (first.data, text)


def test_resolved_overrides_need_neither_the_site_profile_nor_the_variables(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    Path("site.yaml").write_text("data: {threads: 3}\ncluster: {qos: site}")
    overrides = ["cluster.site=site.yaml", "data.val_path=$SCRATCH/val", "data.threads=5"]
    resolved = recipe.resolved_overrides(load("train: {epochs: 2}", *overrides), overrides)
    monkeypatch.delenv("SCRATCH")
    Path("site.yaml").unlink()
    again = load("train: {epochs: 7}", *resolved)
    assert (again.data.val_path, again.data.threads) == (Path("/scratch/val"), 5)
    assert (again.cluster.qos, again.train.epochs) == ("site", 7)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("90", 5400), ("12:00", 720), ("1:02:03", 3723), ("2-3", 183600), ("1-0:30", 88200)],
)
def test_time_limits_are_read_as_slurm_reads_them(time, seconds):
    assert slurm_seconds(time) == seconds


def test_a_sweep_is_every_combination():
    assert recipe.expand_sweep(["a.b=1,2", "c.d=[1,2],[3,4]"]) == [
        ["a.b=1", "c.d=[1,2]"],
        ["a.b=1", "c.d=[3,4]"],
        ["a.b=2", "c.d=[1,2]"],
        ["a.b=2", "c.d=[3,4]"],
    ]
    with pytest.raises(InputError, match="share"):
        recipe.expand_sweep(["cluster.nodes=1,2"])
