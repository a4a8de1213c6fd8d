"""Finding a recipe, merging it with its parents and overrides, and writing the result as YAML."""

import argparse
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from hpc import catalog
from hpc.errors import InputError, SettingError, suggest
from hpc.settings import private, schema, yaml_reader
from hpc.settings.config import Recipe
from hpc.settings.substitution import escape, resolve
from hpc.settings.yaml_reader import Entry, Layer
from hpc.storage import files
from hpc.storage.runfolder import FORMAT_VERSION, RunFolder

log = logging.getLogger(__name__)

SITE_VARIABLE = "SIMCLR_HPC_SITE"
SITE_SECTIONS = ("cluster", "container", "nccl", "watchdog", "data")
MAX_EXTENDS = 20
MAX_SWEEP = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a YAML file, a bundled recipe's name, or a run folder")
    add("overrides", metavar="key=value", nargs="*", default=[], help="recipe keys to override")


def named_or_default(words: list[str]) -> list[str]:
    """Return the arguments, with the default recipe in front if they don't name one."""
    named = words and ("=" not in words[0] or Path(words[0]).exists())
    return words if named else [catalog.DEFAULT_RECIPE, *words]


def load(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read and check a recipe, or the recipe of a run folder.

    Later wins: defaults, the site profile, `extends:`, the file, overrides.
    """
    cls: type[Recipe] = catalog.load(catalog.RECIPE_CLASS)
    given = yaml_reader.from_overrides(overrides, cls)
    if _is_a_runs_own(Path(name)) and "run.dir" not in given:
        name = str(Path(name).parent)  # Its run.dir is the original's, if the run is a copy.
    if Path(name).is_dir() and RunFolder(Path(name)).config.exists():
        # The stored recipe holds its site's settings. Only a newly named site changes them.
        folder = RunFolder(Path(name).absolute())
        stored = _with_parents(folder.config, cls)
        stored["run.dir"] = Entry(escape(str(folder.path), Path), name)
        new_site = _site_layer(given["cluster.site"], cls) if "cluster.site" in given else {}
        return _build(cls, stored | new_site | given)

    path = _find(name, Path(), "")
    merged = {"run.name": Entry(escape(path.stem, str), name)} | _with_parents(path, cls) | given
    site = merged.get("cluster.site") or Entry(os.environ.get(SITE_VARIABLE), SITE_VARIABLE)
    return _build(cls, _site_layer(site, cls) | merged)


def from_overrides(overrides: Sequence[str]) -> Recipe:
    """Return the recipe that has the defaults, the site profile and these keys."""
    cls: type[Recipe] = catalog.load(catalog.RECIPE_CLASS)
    given = yaml_reader.from_overrides(overrides, cls)
    site = given.get("cluster.site") or Entry(os.environ.get(SITE_VARIABLE), SITE_VARIABLE)
    return _build(cls, _site_layer(site, cls) | given)


def check_idle_keys(recipes: Sequence[Recipe], name: str, overrides: Sequence[str]) -> None:
    """Refuse a key that the user has set in vain, since the run would not be what they meant.

    A key of a bundled recipe or of an earlier run does not count. Nor does a key that some run of
    a sweep uses, or that the user has overruled by setting the one that makes it idle.
    """
    cls = type(recipes[0])
    typed = yaml_reader.from_overrides(overrides, cls)
    is_own_file = Path(name).is_file() and not _is_a_runs_own(Path(name))
    in_file = _with_parents(Path(name), cls) if is_own_file else {}
    theirs = re.compile(rf"{re.escape(str(catalog.BUNDLED_RECIPES))}/|(.*/)?config\.yaml, ")
    own = {key: x for key, x in (in_file | typed).items() if not theirs.match(x.origin)}
    top = yaml_reader.from_file(Path(name), cls) if is_own_file else {}

    def layer_of(key: str) -> int:
        """A key of a higher layer overrides one of a lower."""
        return 3 if key in typed else 2 if key in top else int(key in own)

    default = schema.flatten(cls())
    every = [(schema.flatten(recipe), recipe.idle_keys()) for recipe in recipes]
    for key, idle in every[0][1].items():
        is_set = key in own and any(values[key] != default[key] for values, _ in every)
        if is_set and all(key in others for _, others in every):
            sentence = f"{key} has no effect, because {idle.cause} {idle.state}."
            if not (idle.is_harmless or layer_of(idle.cause) + idle.is_meant > layer_of(key)):
                raise InputError(f"{sentence}\nLeave it out, or change {idle.cause}.")
            log.warning(sentence)


def refuse_empty(name: str, overrides: Sequence[str]) -> None:
    """A file that was not saved would start hours of training on the demo set."""
    cls = catalog.load(catalog.RECIPE_CLASS)
    says_what = {"data.path", "run.command"} & yaml_reader.from_overrides(overrides, cls).keys()
    if Path(name).is_file() and not (says_what or yaml_reader.from_file(Path(name), cls)):
        raise InputError(f"{name} is empty. A recipe needs at least one key, such as extends.")


def dump(recipe: Recipe) -> str:
    """Return YAML that `load` reads back as the same recipe."""
    return _as_file(_escaped_values(recipe))


def dump_to_share(recipe: Recipe, shown: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> str:
    """Return the recipe for a report or a tracker, without the keys that can hold a secret.

    `shown` takes the dotted keys, and may hide more.
    """
    return _as_file(shown(private.shareable(_escaped_values(recipe))))


def store(recipe: Recipe, folder: RunFolder) -> None:
    """Write a run's recipe. What may be secret goes in a file that only the user can read."""
    values = _escaped_values(recipe)
    text = _as_file(private.without_secrets(values))
    if secrets := private.secrets_in(values):
        versioned = {"format_version": recipe.format_version, **secrets}
        files.write_text(folder.private, _as_file(versioned), private=True)
        text = f"# {folder.private.name} has {', '.join(secrets)}.\n{text}"
    else:
        folder.private.unlink(missing_ok=True)
    files.write_text(folder.config, text)
    flat = private.without_secrets(schema.flatten(recipe))
    files.write_text(
        folder.settings, json.dumps({"format_version": FORMAT_VERSION, "settings": flat})
    )


def has_secrets(recipe: Recipe) -> bool:
    return bool(private.secrets_in(schema.flatten(recipe)))


def names_its_data(name: str, overrides: Sequence[str]) -> bool:
    """Whether the user has said where the images are, and has not left that to a run's folder."""
    given = yaml_reader.from_overrides(overrides, catalog.load(catalog.RECIPE_CLASS))
    return "data.path" in given or not (Path(name).is_dir() or _is_a_runs_own(Path(name)))


def resolved_overrides(recipe: Recipe, overrides: Sequence[str]) -> list[str]:
    """Return the overrides that made this recipe, with their site profile and variables resolved.

    They mean the same inside a container, which may have neither that file nor those variables.
    Secrets are left out: the job has them already, and anyone on a node can read a command line.
    """
    given = yaml_reader.from_overrides(overrides, type(recipe))
    if "cluster.site" in given:
        given |= _site_layer(given["cluster.site"], type(recipe))
    keys = {".".join(key.split(".")[:depth]) for key in given for depth in (1, 2)}
    keys -= {"cluster.site"}
    values = private.without_secrets(_escaped_values(recipe))
    tree = schema.nest({key: value for key, value in values.items() if key in keys})
    return [f"{name}={_to_yaml(section, flow=True).strip()}" for name, section in tree.items()]


def _escaped_values(recipe: Recipe) -> dict[str, Any]:
    return {
        key: escape(value, schema.type_of(type(recipe), key))
        for key, value in schema.flatten(recipe).items()
    }


def _as_file(values: Mapping[str, Any]) -> str:
    return _to_yaml(schema.nest(values), flow=False)


def _to_yaml(tree: dict[str, Any], *, flow: bool) -> str:
    text = yaml.dump(
        tree, None, _Dumper, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=999
    )
    return text.replace("\xa0", "\\xA0")


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if tag.endswith(":str") and re.search(r"^None$|^[\u2018-\u201e]|[\n\xa0\x85]", value):
            style = '"'  # Without quotes, our YAML reader would change or refuse these.
        return super().represent_scalar(tag, value, style)


def _find(name: str, beside: Path, origin: str, but_not: Path | None = None) -> Path:
    """Return the file that a name means: a path, or else a bundled recipe."""
    path = beside / os.path.expanduser(name)
    bundled = {file.name: file for file in sorted(catalog.BUNDLED_RECIPES.glob("*.yaml"))}
    known = bundled.get(name) or bundled.get(f"{name}.yaml")
    # A user's simclr.yaml that extends "simclr.yaml" means the bundled one.
    if path.exists() and not path.is_dir() and not (known and but_not and path.samefile(but_not)):
        return path
    if known:
        if not origin:
            log.info(f"Using the bundled recipe {known.name}.")
        return known
    if origin and RunFolder(path).config.is_file():
        return RunFolder(path).config
    if path.is_dir():
        raise InputError(
            f"{origin}{path} is a folder, and not a run folder: it has no config.yaml.\n"
            "To go on with a sweep, repeat its command with the same run.dir."
        )
    hint = suggest(name, [*bundled, *(file.name for file in beside.glob("*.y*ml"))])
    raise InputError(
        f"{origin}there is no recipe {name}.{hint}\nBundled recipes: {', '.join(bundled)}."
    )


def _with_parents(path: Path, cls: type, children: tuple[Path, ...] = ()) -> Layer:
    if path.resolve() in children or len(children) > MAX_EXTENDS:
        chain = " -> ".join(file.name for file in (*children, path))
        raise InputError(f"{path}: extends goes round in a circle, or too deep: {chain}.")
    layer = yaml_reader.from_file(path, cls)
    run = RunFolder(path.parent)
    if path == run.config and os.access(run.private, os.R_OK):  # A colleague can't read it.
        layer |= yaml_reader.from_file(run.private, cls)
    parent = layer.pop(yaml_reader.EXTENDS, None)
    if parent is None or parent.text is None:
        return layer
    if not isinstance(parent.text, str):
        raise InputError(f"{parent.origin}: extends takes one recipe, not a list.")
    found = _find(os.path.expandvars(parent.text), path.parent, f"{parent.origin}: ", path)
    inherited = _with_parents(found, cls, (*children, path.resolve()))
    if _is_a_runs_own(found):  # A variant of a run must not train over it.
        inherited = {key: x for key, x in inherited.items() if key not in ("run.dir", "run.name")}
    return inherited | layer


def _is_a_runs_own(file: Path) -> bool:
    folder = RunFolder(file.parent)
    return file == folder.config and os.path.exists(folder.status_file)  # noqa: PTH110


def own_sites() -> Path:
    """Return the folder of the user's own site profiles."""
    return Path(
        os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "simclr-hpc/sites"
    )


def site_file(site: str) -> Path | None:
    """Return the file of a site profile, which is given by its path or its name."""
    path = Path(os.path.expanduser(os.path.expandvars(site)))
    return path if path.is_file() else _named_sites().get(site)


def _named_sites() -> dict[str, Path]:
    folders = (catalog.shipped("slurm") / "sites", own_sites())
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}


def _site_layer(site: Entry, cls: type) -> Layer:
    if not site.text or not isinstance(site.text, str):
        return {}
    if not (path := site_file(site.text)):
        raise InputError(
            f"{site.origin}: cluster.site is {site.text}, which is neither a file nor one "
            f"of: {', '.join(_named_sites())}.\nYour own profiles go in {own_sites()}."
        )
    layer = _with_parents(path, cls)
    for key, entry in layer.items():
        if key.partition(".")[0] not in SITE_SECTIONS:
            raise InputError(f"{entry.origin}: {key} belongs in a recipe, not a site profile.")
    return layer | {"cluster.site": site}


def _build(cls: type[Recipe], layer: Layer) -> Recipe:
    try:
        return schema.build(cls, resolve(cls, layer))
    except SettingError as error:
        entry = layer.get(error.key)
        raise InputError(f"{entry.origin}: {error}" if entry else error) from None


def expand_sweep(sweeps: Iterable[str]) -> list[list[str]]:
    """Turn ["a=1,2", "b=x"] into the overrides of each run: [["a=1", "b=x"], ["a=2", "b=x"]]."""
    runs: list[list[str]] = [[]]
    for sweep in sweeps:
        key, equals, values = sweep.partition("=")
        if not equals or not values:
            raise InputError(f'--sweep takes key=a,b, not "{sweep}".')
        if key.partition(".")[0] == "cluster" or key in ("run.dir", "run.managed"):
            raise InputError(f"--sweep can't vary {key}: a job array shares one batch script.")
        if any(override.startswith(f"{key}=") for override in runs[0]):
            raise InputError(f"--sweep names {key} twice.")
        # A comma inside brackets or quotes belongs to the value.
        choices = re.findall(r"""(?:\[(?:\[[^\]]*\]|[^\]])*\]|"[^"]*"|'[^']*'|[^,])+""", values)
        if (count := len(runs) * len(choices)) > MAX_SWEEP:
            raise InputError(f"--sweep makes {count:,} runs or more, and the most is {MAX_SWEEP}.")
        runs = [[*run, f"{key}={choice.strip()}"] for run in runs for choice in choices]
    return runs
