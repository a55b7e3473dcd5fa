"""Finding and installing nats-server. Stand-ins play apt and the release site, so all stays local."""

import hashlib
import io
import os
import platform
import tarfile

import platformdirs
import pytest

from spanloom.errors import CommandError
from spanloom.local import nats_debian, nats_server
from spanloom.local.nats_server import find_or_install
from tests.support.web import serving

STEM = "nats-server-v2.10.27-darwin-arm64"


def server_script(version):
    return f"#!/bin/sh\necho 'nats-server: v{version}'\n"


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)
    return path


def publish(site, version="2.10.27"):
    script, packed = server_script(version).encode(), io.BytesIO()
    member = tarfile.TarInfo(f"{STEM}/nats-server")
    member.size = len(script)
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(script))
    site.files[f"/v2.10.27/{STEM}.tar.gz"] = packed.getvalue()
    digest = hashlib.sha256(packed.getvalue()).hexdigest()
    site.files["/v2.10.27/SHA256SUMS"] = f"{'0' * 64}  other.zip\n{digest}  {STEM}.tar.gz\n".encode()


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    files = {}
    with serving(lambda request: (200, files[request.path]) if request.path in files else (404, b"")) as site:
        site.files = files
        monkeypatch.setattr(nats_server, "_RELEASES", site.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name) for name in ("first", "second")))
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
        monkeypatch.setattr(platform, "system", lambda: "Darwin")
        monkeypatch.setattr(platform, "machine", lambda: "arm64")
        yield site


@pytest.fixture
def debian(tmp_path, monkeypatch):
    """Its apt lists a third party's archive, which fails the signature check, before Debian's."""
    monkeypatch.setattr(nats_debian, "_KEYRING", write_program(tmp_path / "keyring", ""))
    apt = """#!/bin/sh
        case "$*" in
        indextargets*) echo bookworm main file:/vendor/
            echo bookworm-security main file:/security/
            echo bookworm main file:/debian/;;
        *update) read -r line < sources.list
            case $line in *'file:/debian/ trixie main') ;; *) echo 'E: not signed' >&2; exit 100;; esac;;
        *download*) : > nats-server.deb;;
        esac
    """
    write_program(tmp_path / "first/apt-get", apt)
    binary = write_program(tmp_path / "package/usr/sbin/nats-server", server_script("2.10.27"))
    write_program(tmp_path / "first/dpkg", f"#!/bin/sh\n/bin/cp -R '{binary.parents[2]}' \"$3\"\n")


@pytest.mark.parametrize("old", ["2.9.30", "2.10.26"])
def test_an_old_server_on_path_is_passed_over_for_a_new_one(tmp_path, old):
    write_program(tmp_path / "first/nats-server", server_script(old))
    new = write_program(tmp_path / "second/nats-server", server_script("2.11.0"))
    write_program(tmp_path / "cache/nats-server", server_script("2.12.0"))
    assert find_or_install() == new


def test_the_release_replaces_a_broken_cache_and_is_fetched_once(tmp_path, site):
    publish(site)
    cached = write_program(tmp_path / "cache/nats-server", "half a file")
    assert find_or_install() == find_or_install() == cached
    assert cached.read_text() == server_script("2.10.27")
    assert len(site.requests) == 2
    assert list(cached.parent.iterdir()) == [cached]


def test_a_release_that_fails_its_checksum_is_not_installed(tmp_path, site):
    publish(site)
    site.files[f"/v2.10.27/{STEM}.tar.gz"] += b"\0"
    with pytest.raises(CommandError, match="does not match"):
        find_or_install()
    assert not any((tmp_path / "cache").iterdir())


def test_a_build_that_is_too_old_is_not_installed(site):
    publish(site, version="2.9.0")
    with pytest.raises(CommandError, match="too old"):
        find_or_install()


def test_with_no_source_the_message_gives_the_cause_and_one_command():
    with pytest.raises(CommandError, match=r"(?s)2\.10\.27 or newer.*404.*with: (brew|go) install"):
        find_or_install()


@pytest.mark.usefixtures("debian")
def test_debian_takes_the_first_archive_that_debian_signed(site):
    assert nats_debian.find_mirrors() == ["file:/vendor/", "file:/debian/"]
    assert find_or_install().read_text() == server_script("2.10.27")
    assert site.requests == []


@pytest.mark.usefixtures("debian")
def test_debian_falls_back_on_the_release_when_its_mirror_fails(tmp_path, site, caplog):
    write_program(tmp_path / "first/dpkg", "#!/bin/sh\necho 'E: damaged' >&2; exit 1\n")
    publish(site, version="2.11.0")
    assert find_or_install().read_text() == server_script("2.11.0")
    assert "E: damaged" in caplog.text
