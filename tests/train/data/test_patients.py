"""A patient is on one side of a split, and is named in nothing that leaves the cluster."""

import base64
import itertools
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from astropy.io import fits

from hpc import cli
from hpc.errors import InputError
from hpc.storage.runfolder import RunFolder
from pipelines.decoding import decoders
from pipelines.reading import packing, staging
from tests import forked
from tests.driver import EXACT
from tests.pipelines.stores import test_archives_and_tables as others
from tests.pipelines.stores.scans import writing
from tests.pipelines.stores.scans.writing import assert_images, dicom, nifti, noise, sky
from tests.train.data.test_holding_out import opened
from train import trackers
from train.data import recognition


def image_of(patient, *frames):
    """Its first value tells whose it is."""
    values = noise(*frames, 16, 16, seed=patient)
    values[..., 0, 0] = patient
    return values


def patients_in(source):
    return {decoders.decode(each).values[0, 0, 0] for each in source.fetch(range(len(source)))}


def write_patients(top, patients, id_of=str):
    for patient in patients:
        for visit in range(4):
            name = f"{top}/{'ab'[patient % 2]}/{patient}/{visit}.dcm"
            dicom(name, image_of(patient), PatientID=id_of(patient))


@pytest.mark.parametrize("way", ["dicom", "nifti", "packed"])
def test_no_patient_or_volume_is_on_both_sides_by_default(way):
    if way == "nifti":
        for patient in range(8):
            nifti(f"set/{'ab'[patient % 2]}/{patient}.nii.gz", image_of(patient, 4).T)
    else:
        write_patients("set", range(8))
    if way == "packed":
        packing.pack(writing.opened("set"), Path(way), packing.Options(20, None, 0))
        assert writing.opened(way).is_medical
    words = f"data.path={way if way == 'packed' else 'set'}", "data.val_fraction=0.25"
    data = opened(*words)
    assert (len(data.val), len(patients_in(data.val))) == (8, 2)
    assert not patients_in(data.train) & patients_in(data.val)
    data = opened(*words, "data.group_by=none")
    assert patients_in(data.train) & patients_in(data.val)


def test_a_folder_in_a_zip_file_groups_its_volumes():
    for patient, visit in itertools.product(range(8), range(2)):
        nifti(f"set/{'ab'[patient % 2]}/{patient}/{visit}.nii", image_of(patient, 2).T)
    path = shutil.make_archive("set", "zip", "set")
    data = opened(f"data.path={path}", "data.val_fraction=0.25", "data.group_by=folder")
    assert len(patients_in(data.val) - patients_in(data.train)) == len(data.val) / 4 == 2


def test_two_paths_that_share_a_patient_are_refused():
    write_patients("one", range(4))
    write_patients("two", range(3, 6))
    with pytest.raises(InputError, match=r"share 1 of their patients, such as that of .*/3/0\.dcm"):
        opened("data.path=one", "data.val_path=two")
    shutil.rmtree("two/b/3")
    assert len(opened("data.path=one", "data.val_path=two").val) == 8


@pytest.mark.parametrize("id_", ["", "Anonymous"])
def test_an_anonymised_set_needs_a_key(id_):
    write_patients("one", range(4), lambda _: id_)
    write_patients("two", range(4, 6), lambda _: id_)
    for how in ("data.val_fraction=0.5", "data.val_path=two"):
        with pytest.raises(InputError, match=r"set data\.group_by to a column, to folder"):
            opened("data.path=one", how)
        data = opened("data.path=one", how, "data.group_by=folder")
        assert not patients_in(data.train) & patients_in(data.val)


WRITERS = {
    "a.dcm": lambda name: dicom(name, image_of(1, 3), RescaleSlope=2, RescaleIntercept=-9),
    "a.nii.gz": lambda name: nifti(name, image_of(1, 3).T),
    "a.fits": lambda name: sky(name, *map(fits.ImageHDU, image_of(1, 3))),
    "a.zip": lambda name: others.write_zip(name, {"0.png": others.png(others.IMAGES[0])}),
    "a.mat": lambda name: others.write_matlab(name, 5, X=others.IMAGES.transpose(1, 2, 3, 0)),
    "a.arrow": lambda name: others.write_arrow(name, others.IMAGES),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_pack_a_staged_copy_and_a_runs_own_record_give_the_same_images(name):
    WRITERS[name](name)
    data = opened(f"data.path={name}", "run.dir=run")
    source, folder = data.train, RunFolder(Path("run").absolute())
    images = [decoders.decode(x).values for x in source.fetch(range(len(source)))]
    packing.pack(source, Path("packed"), packing.Options(20, None, None))
    assert_images(writing.opened("packed"), images)
    assert_images(staging.staged(source, Path("stage")), images)
    writing.new(folder.checkpoint(1)).touch()
    data.record(folder)
    kept = recognition.as_begun(data.recipe, data.recipe.data.path, "train")
    assert_images(kept, images)
    assert kept.fingerprint() == source.fingerprint()


def text_of(file):
    """A page has its charts in base 64, and each of their texts as a comment."""
    content = Path(file).read_bytes()
    charts = re.findall(rb'base64,(.*?)"', content)
    return b"".join([content, *map(base64.b64decode, charts)]).decode(errors="replace")


def test_no_patient_is_named_in_a_report_a_tracker_or_an_export(monkeypatch):
    marker = "MRN0451"
    for patient in range(4):
        for visit in range(4):
            name = f"{marker}{'tv'[patient > 1]}/{marker}-{patient % 2}/{marker}-{visit}.dcm"
            about = {"PatientID": f"{marker}{patient}", "PatientName": marker}
            dicom(name, noise(16, 16, seed=4 * patient + visit), **about)
    Path(name).write_text("damaged")
    run = f"sweep/data.val_path={marker}v"
    words = [f"data.path={marker}t", f"data.val_path={marker}v", f"run.dir={run}"]
    words += [
        "train.objective=supervised",
        "model.backbone=shufflenet_v2_x0_5",
        "train.precision=fp32",
    ]
    words += ["train.steps=1", "train.batch_size=4", "train.device=cpu", "eval.enabled=true"]
    forked.hpc("train", *EXACT, *words, "log.report=true")
    assert marker in Path(run, "eval.json").read_text()
    assert cli.main(["export", run, "--classifier", "--out=model.safetensors"]) == 0
    shutil.copytree(run, "sweep/other", ignore=shutil.ignore_patterns("checkpoints"))
    for file in map(Path, ("sweep/other/config.yaml", "sweep/other/settings.json")):
        file.exists() and file.write_text(file.read_text().replace(f"{marker}v", f"{marker}w"))
    assert cli.main(["report", "sweep"]) == 0

    clients = mock.MagicMock()
    client = clients.MlflowClient()
    client.search_runs.return_value = []
    clients.init.return_value.disabled = False
    client.create_run().data = mock.Mock(params={}, tags={}, metrics={})
    for name in ("mlflow", "mlflow.entities", "mlflow.exceptions", "wandb"):
        monkeypatch.setitem(sys.modules, name, clients)
    folder, recipe = RunFolder(Path(run).absolute()), opened(*words).recipe
    Path("scratch").mkdir()
    results = trackers.results_of(folder, Path("scratch"))
    for name in ("mlflow", "wandb"):
        module = {}
        exec(Path(trackers.__file__).with_name(f"{name}.py").read_text(), module)
        module["atexit"] = clients
        module["Tracker"](trackers.Run(recipe, folder, "id")).close(results)
    # The clients are told where the files lie, and send only what is in them.
    sent = re.sub(re.escape(str(folder.path)), "", str(clients.mock_calls))
    assert "train.batch_size" in sent
    assert marker not in sent
    assert [file.name for file in results] == ["report.html", "eval.json"]
    for file in (*results, "sweep/report.html", "model.safetensors.json"):
        assert marker not in text_of(file), file
    with Path("model.safetensors").open("rb") as weights:
        assert marker.encode() not in weights.read(2**20)
    assert "image/jpeg" not in folder.report.read_text()
