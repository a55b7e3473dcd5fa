from spanloom_gateway.core.assignments.edges import Projection
from spanloom_schemas.log.observations import CheckpointPolled
from tests.support.regions import region
from tests.support.scripted import ScriptedCore


def told(core, projection):
    (part,) = projection.changes(core.state, len(core.events), core.now_s)["a"].parts
    return part


def test_a_job_that_declares_saving_and_never_polls_is_signalled_with_the_long_grace():
    core, projection = ScriptedCore(region(a=[1])), Projection()
    core.run("train", 8, command=["train"], checkpoint_on_request=True)
    assert told(core, projection).gang.grace_s == 600
    core.change("train", suspended=True)
    part = told(core, projection)
    assert (part.polls, part.seconds_left) == (False, 600)


def test_an_edge_is_told_of_the_grace_that_a_first_poll_raises():
    core, projection = ScriptedCore(region(a=[1])), Projection()
    core.run("train", 8, command=["train"])
    assert told(core, projection).gang.grace_s == 60
    core.hear(CheckpointPolled("a", core.attempt("train").id))
    assert told(core, projection).gang.grace_s == 600
    core.change("train", suspended=True)
    assert told(core, projection).seconds_left == 600
