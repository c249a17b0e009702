"""The versions that `scripts/test-oldest` installs are the lower bounds of the package."""

import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from support import REPOSITORY


def read_versions(lines):
    requirements = (Requirement(line) for line in lines if not line.startswith("#"))
    return {r.name.lower(): Version(next(iter(r.specifier)).version) for r in requirements}


def test_each_dependency_is_pinned_at_its_lower_bound():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    bounds = read_versions(project["dependencies"] + project["optional-dependencies"]["sklearn"])
    pins = (REPOSITORY / "scripts" / "oldest-requirements.txt").read_text().splitlines()
    assert bounds.items() <= read_versions(pins).items()
