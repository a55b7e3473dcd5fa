"""Installed outside the checkout, the package holds everything that it needs. These use pip's index."""

import shutil
import subprocess
import sys

import pytest

from tests.support.up import EXAMPLES, REPOSITORY, User


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """A commit of the working tree, and an environment that has none of the development tools."""
    folder = tmp_path_factory.mktemp("install")
    source = folder / "source"
    shutil.copytree(
        REPOSITORY, source, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
    )
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "--message", "Scratch")):
        run("git", *arguments, cwd=source)
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    return folder


def wheel(scratch):
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", scratch / "source")
    return next(scratch.glob("dist/*.whl"))


def git_url(scratch):
    return f"git+{(scratch / 'source').as_uri()}"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_package_brings_up_a_region_and_runs_a_job(scratch, tmp_path, package):
    pip = (sys.executable, "-m", "pip", "--python", scratch / "venv/bin/python")
    run(*pip, "uninstall", "--yes", "spanloom")
    run(*pip, "install", "--no-compile", "--constraint", REPOSITORY / "constraints.txt", package(scratch))
    user = User(tmp_path, command=[scratch / "venv/bin/spanloom"])
    try:
        user.up()
        user.run("submit", EXAMPLES / "hello.yaml")
        user.wait_for("hello", "succeeded")
    finally:
        user.close()
