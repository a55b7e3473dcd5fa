"""Writes the log and the snapshot of this version's format: `python -m tests.compat.make`.

Run it whenever the unreleased format gains something. A released format is never made again.
"""

import json
import logging
from pathlib import Path

import msgspec

from spanloom_edge.core.inventory import report_hardware
from spanloom_gateway.audit.reports import state_at
from spanloom_gateway.core.commands import (
    AddEntry,
    CancelEntry,
    Configure,
    DeclareLost,
    Drain,
    IssueToken,
    OpenSession,
    RenewToken,
    ReportFabric,
    RevokeToken,
    SetSilent,
    Trust,
)
from spanloom_gateway.fold.fold import encode_snapshot
from spanloom_schemas.log.decisions import (
    Decision,
    FormatFinalised,
    LogRestored,
    SliceJobsCancelled,
    WriterResumed,
    WriterStarted,
)
from spanloom_schemas.log.gang import AttemptId, Rendezvous
from spanloom_schemas.log.observations import (
    AddressesFound,
    CheckpointPolled,
    CheckpointSaved,
    Endpoint,
    HealthChanged,
    NicHealthChanged,
    NodesRestricted,
    Observation,
    PartEnded,
    PartEvicted,
    PartRefused,
    PartVetted,
    ProgressChanged,
    ReadinessChanged,
    RendezvousFound,
    Restriction,
    UnknownPart,
    UnknownPartsReported,
    WorkerFailed,
)
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.access import Grant, Renewal
from spanloom_schemas.spec.calendar import EntrySpec, Maintenance, TenantGpus
from spanloom_schemas.spec.region import KeyRange, Policy, Tenant
from tests.compat.vocabulary import vocabulary
from tests.support.played_log import PlayedLog
from tests.support.regions import ACTOR, region
from tests.support.scripted import ScriptedCore
from tests.support.switches import switch

RELEASED_FORMAT = 1
TENANTS = (Tenant("lab"), Tenant("owner", floor={"gpus": 16}))


def finish(core):
    core.run("done", 32, tenant="lab", command=["train"], env={"KEY": "private"})
    core.hear(RendezvousFound("a", core.attempt("done").id, Rendezvous("worker-0", 29500)))
    core.submit("dependant", 8, tenant="lab", after=["done"])
    core.cancel("dependant")
    core.end("done", "finished")
    core.run("unlucky", 16, tenant="lab")
    (part,) = core.attempt("unlucky").placement.parts
    core.hear(PartEnded(part.cluster, core.attempt("unlucky").id, "failed", "it crashed", (), 1))
    core.do(Trust(ACTOR, part.cluster, part.nodes[0]))
    core.run("crashes", 8, tenant="lab")
    attempt = core.attempt("crashes")
    core.hear(WorkerFailed(attempt.clusters[0], attempt.id, 0, "worker 0 exited with code 1"))
    core.end("crashes", "failed")


def hang(core):
    core.run("hangs", 8, tenant="lab", command=["train"], progress_timeout_s=60)
    attempt = core.attempt("hangs")
    core.hear(ProgressChanged(attempt.clusters[0], attempt.id, quiet_s=60))
    core.end("hangs", "stopped")
    core.cancel("hangs")


def refuse(core):
    core.submit("refused", 8, tenant="lab")
    attempt = core.attempt("refused")
    core.hear(PartRefused(attempt.clusters[0], attempt.id, Reason("busy", "the node is busy")))
    core.change("refused", suspended=True, priority=3, time_limit_s=7200)
    for attempt in list(core.state.attempts.values()):
        core.end("refused", "stopped", attempt.clusters)
    core.wait(600)


def block(core):
    """A job holds a reservation, which lapses while the hardware cannot hold it."""
    core.run("small", 8, tenant="lab", interactive=True)
    core.do(OpenSession(ACTOR, "small", core.attempt("small").id, 0, "1-0-0123456789abcdef", terminal=True))
    core.submit("blocked", 32, tenant="lab")
    core.hear(HealthChanged("b", "b0-1", "down"))
    core.hear(HealthChanged("b", "b0-1", "healthy"), NicHealthChanged("b", "b0-1", "ib3", "faulty"))
    core.cancel("blocked")
    core.end("small", "finished")


def preempt(core):
    core.run("victim", 32, tenant="lab", clusters=["a", "b"], checkpoint_grace_s=30)
    attempt = core.attempt("victim").id
    core.hear(CheckpointPolled("a", attempt), CheckpointSaved("a", attempt, "saves/1", 100))
    core.submit("claimant", 16, tenant="owner", clusters=["a", "b"], lost_after_s=120)


def vet(core):
    """One cluster will never run a job, and the other has yet to say."""
    core.accepts_all = False
    core.run("filler", 32, tenant="lab", clusters=["a", "b"])
    core.submit("picky", 8, tenant="lab", clusters=["a", "b"], priority=1, command=["train"])
    (question,) = core.state.vetting.questions.values()
    core.hear(PartVetted(question.awaited[0], "picky", Reason("no_image", "it has none"), lasting=True))
    core.cancel("picky")
    core.cancel("filler")
    core.end("filler", "stopped")
    core.accepts_all = True


def lose(core):
    core.wait(31)
    core.end("victim", "stopped")
    core.hold("claimant")
    core.start("claimant")
    (home,) = core.attempt("claimant").clusters
    core.do(SetSilent(home, True))
    core.wait(121)
    core.do(DeclareLost(ACTOR, home))
    core.do(SetSilent(home, False))


def operate(core):
    for token in ("kept", "revoked"):
        core.do(IssueToken(ACTOR, token, "ada", (Grant("auditor"),), "0" * 64, 900, Renewal(900, 9000)))
    core.do(RenewToken(ACTOR, "kept", 86400))
    core.do(RevokeToken(ACTOR, "revoked"))
    core.record(WriterStarted(core.now_s, "gateway"), FormatFinalised(core.now_s, ACTOR, FORMAT_VERSION))
    core.record(WriterResumed(core.now_s))
    core.record(NodesRestricted("a", (Restriction("a0-1", "cordoned"),)))
    core.do(Drain(ACTOR, "a", True, nodes=("a0-1",)))
    core.record(NodesRestricted("a", (Restriction("a0-1"),)))


def plan_ahead(core):
    """A booking makes way for maintenance, which begins and is ended early. The booking stays."""
    later_s = core.now_s + 10**6
    core.do(
        AddEntry(ACTOR, EntrySpec("launch", later_s, later_s + 60, TenantGpus("owner", 8, clusters=("a",))))
    )
    (node,) = core.state.calendar["launch"].names["a"]
    core.do(AddEntry(ACTOR, EntrySpec("firmware", core.now_s, later_s + 60, None, Maintenance("a", (node,)))))
    core.do(CancelEntry(ACTOR, "firmware"))


def serve(core):
    """The second revision never becomes ready."""
    schedule = {"windows": [{"start": "0:00", "end": "0:00", "replicas": 1}]}
    rollout = {"ready_within_s": 5, "settle_s": 0}
    keys = {
        "replicas": 1,
        "command": ["first"],
        "ports": {"http": 80},
        "schedule": schedule,
        "rollout": rollout,
    }
    core.submit("chat", 1, tenant="lab", clusters=["c", "d"], kind="service", **keys)
    core.hold("chat-0")
    core.start("chat-0")
    attempt = core.attempt("chat-0")
    core.hear(ReadinessChanged(attempt.clusters[0], attempt.id, Endpoint("10.0.0.1", {"http": 80})))
    core.change("chat", replicas=1, command=("second",))
    core.hold("chat-1")
    core.start("chat-1")
    core.wait(10)
    core.end("chat-1", "stopped")


def share(core):
    """A slice over a circuit, whose first start the driver fails, with an array in it."""
    core.submit("team", 20, tenant="lab", kind="slice", clusters=["c", "d"], spine_gbps=100)
    core.do(ReportFabric(core.state.fabric.version, "a mirror is stuck"))
    core.end("team", "stopped")
    core.wait(1)
    core.do(ReportFabric(core.state.fabric.version))
    core.hold("team")
    core.start("team")
    core.submit("sweep", 8, tenant="lab", slice="team", array=3)
    core.hold("sweep-0")
    core.start("sweep-0")
    attempt = core.attempt("sweep-0")
    core.hear(AddressesFound(attempt.clusters[0], attempt.id, ("10.0.0.2",)))
    core.hear(PartEvicted(attempt.clusters[0], attempt.id, attempt.placement.parts[0].nodes[0]))


def disband(core):
    core.cancel("team")
    core.record(SliceJobsCancelled(core.now_s, "team", 512))  # only a far larger slice has any left
    for name in ("sweep-0", "sweep-1", "team"):
        core.end(name, "stopped")


def restore(core):
    core.record(LogRestored(core.now_s, ACTOR, 2))
    stranger = UnknownPart(AttemptId("stranger", 1, 1), {"a0-0": 1})
    core.events += [UnknownPartsReported("a", 2, (stranger,)), UnknownPartsReported("b", 2, ())]


def main():
    assert FORMAT_VERSION > RELEASED_FORMAT, "this format is released; raise FORMAT_VERSION"
    logging.disable()
    keys = {"tenants": TENANTS, "policy": Policy(min_run_s=0)}
    core = ScriptedCore(region({"ab": 800}, a=[2], b=[2], **keys))
    for scene in (finish, hang, refuse, vet, block, operate):
        scene(core)
    core.do(Drain(ACTOR, "a", False, nodes=("a0-1",)))
    plan_ahead(core)
    fabric = {"switches": (switch({"c": 1, "d": 1}),), "partition_keys": KeyRange(256, 259)}
    larger = region({"ab": 800}, a=[2], b=[2], c=[2], d=[2], **keys, **fabric)
    core.do(Configure(ACTOR, larger.config))
    core.hear(*(event for name in "cd" for event in report_hardware(name, larger.hardware[name])))
    for scene in (share, serve, preempt):
        scene(core)
    log, logged = PlayedLog(core.events), len(core.events)
    log.observe(b"malformed")
    snapshot = encode_snapshot(log.folded().save())  # while a claim waits for its victim
    for scene in (lose, disband, restore):
        scene(core)
    lines = log.add(*core.events[logged:]).export()

    folder = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    folder.mkdir(exist_ok=True)
    words = sorted(vocabulary(Decision | Observation))
    (folder / "vocabulary.txt").write_text("".join(f"{word}\n" for word in words))
    (folder / "log.jsonl").write_bytes(b"".join(lines))
    (folder / "snapshot").write_bytes(snapshot)
    expected = json.loads(msgspec.json.encode(state_at(lines)))
    (folder / "expected.json").write_text(json.dumps(meaning(expected), indent=1) + "\n")


def meaning(state):
    """What the log says, less the reasons for waiting, which a later version may improve."""
    for job in state["jobs"]:
        if job["state"] not in ("succeeded", "failed", "cancelled"):
            del job["reason"]
    tenants = [{key: tenant[key] for key in ("path", "floor", "used")} for tenant in state["tenants"]]
    return {key: state[key] for key in ("sequence", "hash", "set_aside", "jobs")} | {"tenants": tenants}


if __name__ == "__main__":
    main()
