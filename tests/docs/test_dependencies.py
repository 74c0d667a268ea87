import re
import tomllib

from tests.support.imports import find_imported_distributions
from tests.support.tools import REPOSITORY_ROOT


def test_every_imported_distribution_is_declared():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    requirement_groups = project["dependencies"], *project["optional-dependencies"].values()
    declared_distributions = {
        re.match(r"[\w-]+", requirement)[0] for group in requirement_groups for requirement in group
    }

    imported_distributions = find_imported_distributions(
        path.read_text() for path in REPOSITORY_ROOT.glob("authz/**/*.py")
    )

    assert "flask" in imported_distributions
    assert imported_distributions - declared_distributions == set()


def test_no_dependency_removes_the_header_limit_of_uvicorn():
    pins = (REPOSITORY_ROOT / "requirements.txt").read_text()

    assert "\nuvicorn==" in pins
    assert "\nhttptools==" not in pins
