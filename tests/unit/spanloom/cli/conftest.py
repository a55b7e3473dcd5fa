import platformdirs
import pytest
from click.testing import CliRunner

from spanloom.cli import main


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    for name in ("SPANLOOM_URL", "SPANLOOM_TOKEN", "SPANLOOM_NATS_URL", "SPANLOOM_DEBUG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platformdirs, "user_state_path", lambda _: tmp_path / "state")
    monkeypatch.setattr("spanloom.client.request._FIRST_PAUSE_S", 0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def spanloom():
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
