import signal

import pytest

# A shell's background jobs ignore SIGINT, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share servers run in one process: those of a file, and all those on Kubernetes."""
    for item in items:
        is_kubernetes = item.path.parent.parts[-3:] == ("integration", "edge", "kubernetes")
        item.add_marker(pytest.mark.xdist_group("kubernetes" if is_kubernetes else item.path.stem))
