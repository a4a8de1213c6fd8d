"""Inputs past a limit are refused quickly, and odd surroundings give one true line."""

import json
import shutil
import struct
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from hpc import cli
from hpc.scheduler import slurm
from hpc.settings import recipe
from hpc.state import ownership
from hpc.storage import history
from hpc.storage.runfolder import RunFolder, Status
from tests.driver import ROOT, command, hpc, photo_folder, run, status


def capped(*words, expect=2):
    """Run a command in 1 GB and 10 s of CPU."""
    output = run(["prlimit", f"--data={10**9}", "--cpu=10", *command(*words)], expect, timeout=60)
    assert "Traceback" not in output
    return output


def new_run(path, **fields):
    (folder := RunFolder(Path(path).absolute())).logs.mkdir(parents=True)
    folder.config.write_text(recipe.dump(recipe.load("simclr.yaml", [f"run.dir={folder.path}"])))
    folder.write_status(Status(**fields))
    return folder


def test_three_sweeps_of_a_thousand_are_counted_before_they_are_made():
    values = ",".join(map(str, range(1, 1001)))
    sweeps = [f"--sweep={key}={values}" for key in ("run.seed", "train.epochs", "optim.lr")]
    assert "the most is 1000" in capped("submit", "simclr.yaml", *sweeps, "--dry-run")


def test_a_list_with_a_line_of_two_gigabytes_is_refused():
    with Path("list.txt").open("w") as file:
        file.write("a" * 200_000)
        file.truncate(2 * 10**9)
    assert "line 1: not a list of files" in capped("scan", "list.txt")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"run:\n  name: a{' ' * 190_000}b\n  seeed: 1", "is not a recipe key"),
        (f"run:\n  name: &a {'a' * 90_000}\ncluster:\n  setup: [{'*a,' * 9000}]", "too many alias"),
        ("# Nothing is here.\n", "is empty"),
    ],
    ids=["spaces", "aliases", "empty"],
)
def test_an_odd_recipe_is_read_or_refused_quickly(text, said):
    Path("odd.yaml").write_text(text)
    assert said in capped("submit", "odd.yaml", "--dry-run")


def test_a_member_of_three_gigabytes_and_an_image_of_too_many_pixels_are_bad_unread():
    Image.new("L", (9, 9)).save("small.bmp")
    bomb = bytearray(Path("small.bmp").read_bytes())
    struct.pack_into("<ii", bomb, 18, 20_000, 20_000)
    Path("bomb.bmp").write_bytes(bomb)
    (huge := tarfile.TarInfo("huge.jpg")).size = 3 * 2**30
    with Path("a.tar").open("wb") as file:
        file.write(huge.tobuf())
        file.seek(huge.size, 1)
        with tarfile.open(fileobj=file, mode="w") as tar:
            tar.add("bomb.bmp")
            tar.add("small.bmp")
    found = json.loads(capped("scan", "a.tar", "--json", expect=0))
    reasons = [each["reason"] for each in found["bad"]]
    assert reasons[0] == "it has over 1,073,741,824 bytes"
    assert reasons[1].startswith("it has over 100,000,000 pixels. data.tile_size")


def test_a_pipe_among_the_shards_and_a_looping_link_among_the_images_are_named():
    shutil.copytree(ROOT / "tests/kept/version-1/shards", "shards")
    run(["mkfifo", "shards/shard-000002.tar"])
    assert "shard-000002.tar is not a regular file" in capped("scan", "shards")
    (photo_folder("photos", 3) / "loop.jpg").symlink_to("loop.jpg")
    found = json.loads(hpc("scan", "photos", "--json"))
    assert (found["images"], [Path(each["file"]).name for each in found["bad"]]) == (
        4,
        ["loop.jpg"],
    )


def test_status_asks_slurm_nothing_about_runs_that_have_ended(monkeypatch, capsys):
    for number in range(20):
        ownership.hand_over(new_run(f"runs/{number}", state="completed"), str(number))
    monkeypatch.setattr(slurm, "run", lambda *words, **_: pytest.fail(f"it ran {words}"))
    assert cli.main(["status", "runs"]) == 0
    assert capsys.readouterr().out.count("completed ") == 20


def test_status_takes_any_lines_that_a_users_program_logs():
    new_run("run", state="completed").metrics.write_text('{"step": 1, "loss": 0.5}\n[1]\n7\n')
    assert "completed" in hpc("status", "run")


@pytest.mark.parametrize("home", ["/dev/null/home", "/proc/home"])
def test_a_cache_that_cannot_be_made_names_the_variable_that_moves_it(home):
    env = {"HOME": home, "SIMCLR_HPC_CACHE": "", "XDG_CACHE_HOME": ""}
    assert "Set SIMCLR_HPC_CACHE" in hpc("scan", "mnist", env=env, expect=1)


def test_a_copy_of_a_run_and_a_variant_of_it_never_point_at_the_original():
    ownership.claim(new_run("first", state="running"), ownership.Owner.this_process())
    shutil.copytree("first", "copy")
    assert recipe.load("copy/config.yaml").run.dir == Path("copy").absolute()
    Path("variant.yaml").write_text("extends: first")
    assert recipe.load("variant.yaml").run.dir is None
    assert (status("first")["state"], status("copy")["state"]) == ("running", "stopped")
    assert "copied from" in status("copy")["reason"]


def test_a_long_history_is_cut_in_place_and_sampled_with_its_rare_lines(monkeypatch):
    monkeypatch.setattr(history, "MOST_LINES", 50)
    monkeypatch.setattr(history, "PIECE_BYTES", 100)
    lines = [{"step": step, "loss": 1} for step in range(1, 1001)]
    lines[76] |= {"startup_s": 3}
    lines.insert(333, {"step": 333, "bank_images": 9})
    (file := Path("metrics.jsonl")).write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 1')
    history.cut_after(file, 901)
    assert list(map(json.loads, file.read_text().splitlines())) == lines[:902]
    sampled, end = history.sample(file)
    assert (end, history.scores(file)) == (file.stat().st_size, [lines[333]])
    assert 25 <= len(sampled) <= 54
    assert all(lines[at] in sampled for at in (0, 76, 333, 901))
