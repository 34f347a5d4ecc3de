"""What keeps the dependency ranges true between runs of infra/check-ranges."""

import re
import runpy
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "infra/check-ranges"))
DEPENDENCIES = [*map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])]
PINNED = {
    canonicalize_name(name): version
    for name, version in re.findall(r"^(\S+)==(\S+)", (ROOT / "infra/constraints.txt").read_text(), re.MULTILINE)
}


def test_every_range_has_two_ends_and_holds_the_pinned_version():
    for each in DEPENDENCIES:
        assert {bound.operator for bound in each.specifier} == {">=", "<"}, each
        assert PINNED[canonicalize_name(each.name)] in each.specifier, each


def test_the_lowest_end_pins_every_lower_bound():
    chosen = SCRIPT["choose_requirements"]("lowest", None)
    for each in DEPENDENCIES:
        pin = Requirement(chosen[each.name])
        assert pin.extras == each.extras
        assert [str(pin.specifier)] == [f"=={bound.version}" for bound in each.specifier if bound.operator == ">="]


def test_the_subset_names_tests_that_exist():
    for entry in SCRIPT["SUBSET"]:
        path, _, name = entry.partition("::")
        assert f"def {name}(" in (ROOT / path).read_text() if name else (ROOT / path).exists()


def test_rays_private_names_lie_in_one_file_and_no_later_ray_is_admitted():
    private = re.compile(r"\bray\._|from ray import _|ray\.dashboard|\bRAY_[a-z]|ray_bootstrap_config")
    sources = [path for top in ("cluster", "worker", "engine", "infra/deploy") for path in (ROOT / top).rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["internals.py"]
    major, minor, _ = PINNED["ray"].split(".")
    assert f"{major}.{int(minor) + 1}" not in next(each for each in DEPENDENCIES if each.name == "ray").specifier
