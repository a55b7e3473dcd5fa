"""A role's first container as a local process."""

import pytest

from spanloom_edge.backends.local.containers import command_and_environment
from spanloom_schemas.spec.job import Role
from spanloom_schemas.wire.assignments import Program, Step
from tests.support.edge_parts import gang, part


def test_a_role_starts_although_worker_0_has_no_address_yet():
    """As when worker 0 is a pod in another cluster."""
    role = Role("worker", {"spec": {"containers": [{"command": ["echo", "$(SPANLOOM_WORKER)"]}]}})
    running = part("j", Step.RUN, gang(first_worker=1, program=Program(roles=(role,))))
    command, variables = command_and_environment(running, 1, {})
    assert (command, variables["SPANLOOM_MASTER_ADDR"]) == (("echo", "1"), "")


def test_variables_that_each_double_the_one_before_are_refused():
    env = [{"name": f"V{at + 1}", "value": f"$(V{at})$(V{at})"} for at in range(24)]
    role = Role("worker", {"spec": {"containers": [{"command": ["true"], "env": env}]}})
    with pytest.raises(OSError, match="expand to more than 2 MiB"):
        command_and_environment(part("j", Step.RUN, gang(program=Program(roles=(role,)))), 0, {})
