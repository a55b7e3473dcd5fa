"""Fetches Debian's build of nats-server through this machine's own apt mirror, without root."""

import shutil
import subprocess
from pathlib import Path

from spanloom.errors import CommandError

# The first release whose build is new enough. That build also runs on the release before.
_SUITE = "trixie"
_COMPATIBLE_SUITES = {"bookworm", "trixie", "forky", "oldstable", "stable", "testing", "unstable", "sid"}
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_MAX_MIRRORS = 3
_STEP_TIMEOUT_S = 300

# Read after the machine's own settings, so that its proxies apply but its lists and hooks are left alone.
_PRIVATE_APT = """\
Dir::Etc::sourcelist "{folder}/sources.list";
Dir::Etc::sourceparts "{folder}/none";
Dir::Etc::preferences "{folder}/none/preferences";
Dir::Etc::preferencesparts "{folder}/none";
Dir::State::lists "{folder}/lists";
Dir::State::status "{folder}/status";
Dir::Cache "{folder}/cache";
APT::Default-Release "";
APT::Update::Error-Mode "any";
Acquire::Languages "none";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


def find_mirrors() -> list[str]:
    """Returns the archives in apt's sources that look like Debian's, or nothing on another system."""
    if not (shutil.which("apt-get") and _KEYRING.exists()):
        return []
    columns = "$(RELEASE) $(COMPONENT) $(REPO_URI)"
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", columns, "Target-Of: deb")
    rows = (line.split() for line in listed.splitlines())
    mirrors = [row[2] for row in rows if len(row) == 3 and row[0] in _COMPATIBLE_SUITES and row[1] == "main"]
    return list(dict.fromkeys(mirrors))[:_MAX_MIRRORS]


def fetch(mirrors: list[str], scratch: Path, program: str) -> Path:
    """Downloads the program from the first mirror that works. A look-alike fails the signature check."""
    failures = []
    for index, mirror in enumerate(mirrors):
        try:
            return _fetch_from(mirror, scratch / str(index), program)
        except CommandError as error:
            failures.append(str(error))
    raise CommandError("; ".join(failures))


def _fetch_from(mirror: str, folder: Path, program: str) -> Path:
    for name in ("lists/partial", "cache", "none"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    (folder / "sources.list").write_text(
        f"deb [signed-by={_KEYRING} target=Packages] {mirror} {_SUITE} main\n"
    )
    (folder / "apt.conf").write_text(_PRIVATE_APT.format(folder=folder))
    _run("apt-get", "-c", "apt.conf", "update", cwd=folder)
    _run("apt-get", "-c", "apt.conf", "download", program, cwd=folder)
    for package in folder.glob("*.deb"):
        _run("dpkg", "--extract", package.name, "unpacked", cwd=folder)
    for binary in folder.glob(f"unpacked/usr/*bin/{program}"):
        return binary
    raise CommandError(f"Debian's package holds no {program}")


def _run(*command: str, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=_STEP_TIMEOUT_S
        )
    except subprocess.TimeoutExpired as error:
        raise CommandError(f"{command[0]} took over {_STEP_TIMEOUT_S} s") from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("E:")]
        raise CommandError(f"{command[0]} said: {errors[0] if errors else done.stderr.strip()}")
    return done.stdout
