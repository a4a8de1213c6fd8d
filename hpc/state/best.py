"""Choosing a run's best checkpoint by `eval.best`, and saying whether it has beaten step 0."""

from hpc.errors import InputError, suggest
from hpc.state import intervals, metric_names, scores
from hpc.state.scores import Record
from hpc.storage.runfolder import Best, RunFolder

FLATTERS = "chose the checkpoint, so it flatters. Publish a score on other images."


def choose(folder: RunFolder, newest: Record, wanted: str) -> Best:
    """Compare the newest scores with those of the earlier steps that still have a checkpoint.

    A score on other images does not count, and of equal ones the earliest wins.
    """
    sets = scores.by_set(newest)
    name, _, metric = wanted.rpartition("/")
    if wanted == "auto":
        name = next(iter(sets))
        metric = str(metric_names.main_key(sets[name]))
    if metric not in (now := sets.get(name, {})):
        known = [key for key in newest if f"{key}_low" in newest]
        raise InputError(f"eval.best is {wanted}, which is not scored.{suggest(wanted, known)}")
    earlier = {
        each["step"]: each
        for each in scores.of_run(folder)
        if each["step"] < now["step"] and scores.basis(each) == scores.basis(now)
        if metric in each and folder.checkpoint(each["step"]).exists()
    }
    found = max([*earlier.values(), now], key=lambda x: metric_names.sign(metric) * x[metric])
    return Best(step=found["step"], set=name, metric=metric, images=scores.images_of(found))


def in_words(folder: RunFolder) -> str | None:
    best, kept = folder.best(), scores.of_run(folder)
    alike = [x for x in kept if best and x["set"] == best.set and best.metric in x]
    if not (best and (chosen := next((x for x in alike if "chose_checkpoint" in x), None))):
        return None
    name = f"{best.set}/{best.metric}".lstrip("/")
    text = f"the best {name}, {intervals.with_its_interval(chosen, best.metric)}"
    starts = (x for x in alike if not x["step"] and scores.basis(x) == scores.basis(chosen))
    first = next(starts, {})
    start = first.get("measured_on", {}).get("start", "the random weights")
    if not best.step:
        return f"No checkpoint has beaten {start}: step 0 has {text}."
    if gain := intervals.difference(chosen, first, best.metric):
        text += f". Against {start}: {gain}"
    return f"Step {best.step:,} has {text}.\nThat score {FLATTERS}"
