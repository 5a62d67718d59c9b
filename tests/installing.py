"""actorlab as users install it: apart from the checkout, in an environment of its own."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from tiny import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_checkout(folder):
    """A repository with the files as they are now, committed or not."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "--message=Copy", cwd=folder)
    return folder


def wheel_of(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir=dist", ".", cwd=source)
    (wheel,) = source.glob("dist/actorlab-*.whl")
    return wheel


def install(requirement, folder):
    """Returns its folder of programs. It borrows our 8 GB of dependencies, but not our link to the checkout."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-build-isolation", "--ignore-installed"
    run(folder / "bin/python", "-m", "pip", "install", *options, requirement)
    where = run(folder / "bin/python", "-c", "import actorlab; print(actorlab.__file__)", cwd=folder)
    assert where.startswith(str(packages))
    return folder / "bin"
