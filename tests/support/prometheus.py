"""A real Prometheus on loopback, and its promtool."""

import json
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from spanloom.local import nats_debian
from tests.support.conda import installed
from tests.support.nats import free_port


def promtool(*arguments, given=None):
    done = subprocess.run([_promtool(), *arguments], input=given, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def _promtool():
    """Returns promtool from PATH, or else from Debian, since conda-forge's Prometheus comes without it."""
    if found := shutil.which("promtool"):
        return found
    kept = platformdirs.user_cache_path("spanloom", ensure_exists=True) / "promtool"
    if not kept.exists():
        mirrors = nats_debian.find_mirrors()
        assert mirrors, "put promtool on PATH: this system has no Debian mirror to fetch it from"
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            nats_debian.fetch(mirrors, Path(scratch), "promtool").replace(kept)
    return kept


@contextmanager
def prometheus(folder, target, *more_jobs):
    """Runs a Prometheus that scrapes `target` twice a second, and yields its URL."""
    scrape = {"job_name": "all", "static_configs": [{"targets": [target], "labels": {"site": "west"}}]}
    settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape, *more_jobs]}
    config = folder / "prometheus.json"
    config.write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={config}", f"--storage.tsdb.path={folder}/tsdb", f"--web.listen-address={address}"
    program = installed("prometheus", "prometheus >=2.34") / "prometheus"
    with (
        (folder / "prometheus.log").open("w") as log,
        subprocess.Popen([program, *flags], stderr=log) as server,
    ):
        try:
            yield f"http://{address}"
        finally:
            server.kill()
