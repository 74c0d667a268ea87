import re
import subprocess
import sys
import tomllib
import zipfile

from tests.support.tools import REPOSITORY_ROOT


def test_wheel_contains_exactly_package_files(tmp_path):
    build_command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target=wheel",
        f"--directory={tmp_path}",
    ]
    subprocess.run(build_command, cwd=REPOSITORY_ROOT, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged_paths = {name for name in wheel.namelist() if ".dist-info/" not in name}
    source_files = (
        path
        for path in REPOSITORY_ROOT.glob("authz/**/*")
        if path.is_file() and path.suffix != ".pyc"
    )
    assert packaged_paths == {str(path.relative_to(REPOSITORY_ROOT)) for path in source_files}
    assert {"authz/py.typed", "authz/server/web/templates/consent.html"} <= packaged_paths


def test_pinned_versions_equal_declared_minimum_versions():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    optional_requirements = [
        requirement for extra in project["optional-dependencies"].values() for requirement in extra
    ]
    pinned_requirements = (REPOSITORY_ROOT / "requirements.txt").read_text().split()

    for requirement in project["dependencies"] + optional_requirements:
        name, minimum_version = re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement).groups()
        assert f"{name}=={minimum_version}" in pinned_requirements
