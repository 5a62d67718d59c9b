"""The wheel, and an install from git. The demo's tests run the wheel too."""

import zipfile

import pytest
from installing import install, run

pytestmark = pytest.mark.slow


def test_the_wheel_has_every_file_and_no_other_top_level_name(checkout_copy, wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"actorlab"}
    sources = run("git", "ls-files", "components", cwd=checkout_copy).split()
    assert {name.removeprefix("components/") for name in sources} < set(names)


def test_an_install_from_git_is_the_wheel(checkout_copy, wheel, tmp_path):
    programs = install(f"git+{checkout_copy.as_uri()}", tmp_path / "environment")
    (packages,) = programs.parent.glob("lib/*/site-packages")
    with zipfile.ZipFile(wheel) as built:
        for name in (name for name in built.namelist() if name.startswith("actorlab/")):
            assert (packages / name).read_bytes() == built.read(name), name
    assert "Made the workspace" in run(programs / "actorlab", "init", "new", "--recipe", "hie", cwd=tmp_path)


def test_the_checkout_needs_no_symbolic_links(checkout_copy):
    modes = {line.split()[0] for line in run("git", "ls-files", "--stage", cwd=checkout_copy).splitlines()}
    assert modes == {"100644", "100755"}
