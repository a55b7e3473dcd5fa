"""Plays a region in which every reason that can name another tenant's job occurs, under hostile names.

`tests/compat/format-1/reasons.jsonl` is its log as the first release wrote it. Everything that a member of
`lab` may not see contains the word `secret`.
"""

from spanloom_gateway.core.commands import Drain, ReportFabric, Submit
from spanloom_schemas.log.observations import CheckpointPolled, Endpoint, PartEnded, ReadinessChanged
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import ACTOR, job, region
from tests.support.scripted import ScriptedCore
from tests.support.switches import switch

RIVAL = "secret-rival"
# Pieces of the scheduler's own sentences, which would mislead a filter that searched for them.
BAIT = " to make room for x); evicted by the fabric driver failed: y"


def name_of(job_id):
    return f"{job_id}{BAIT}"


class HostileCore(ScriptedCore):
    def submit(self, job_id, gpus, cluster, **keys):
        is_rival = job_id.startswith("secret")
        spec = job(
            f"{name_of(job_id)} secret" if is_rival else name_of(job_id),
            gpus,
            tenant=RIVAL if is_rival else "lab",
            **({"clusters": list(cluster)} if cluster else {}),
            **keys,
        )
        self.do(Submit("secret-user" if is_rival else ACTOR, job_id, spec))

    def run(self, job_id, gpus, cluster, **keys):
        self.submit(job_id, gpus, cluster, **keys)
        self.launch(job_id)

    def launch(self, job_id):
        self.hold(job_id)
        self.start(job_id)

    def stop(self, job_id, outcome="stopped"):
        """Ends the job's oldest attempt, which may have a successor."""
        attempt = next(attempt for attempt in self.state.attempts.values() if attempt.job.id == job_id)
        self.hear(*(PartEnded(cluster, attempt.id, outcome) for cluster in attempt.clusters))

    def serve(self, job_id, cluster):
        """Starts a service with one ready replica, and begins a rollout."""
        rollout = {"ready_within_s": 0.5, "settle_s": 0}
        self.submit(job_id, 4, cluster, kind="service", command=["a"], ports={"http": 80}, rollout=rollout)
        self.launch(f"{job_id}-0")
        self.hear(
            ReadinessChanged(cluster, self.attempt(f"{job_id}-0").id, Endpoint("10.0.0.1", {"http": 80}))
        )
        self.change(job_id, command=("b",))
        self.launch(f"{job_id}-1")


def preempt(core):
    core.run("stopped", 8, "a")
    core.submit("secret-a", 8, "a", job_class="critical")
    core.stop("stopped")
    core.launch("secret-a")


def preempt_within_tenant(core):
    core.run("junior", 8, "b")
    core.submit("senior", 8, "b", job_class="critical")
    core.stop("junior")
    core.launch("senior")


def shrink(core):
    core.run("shrunk", 16, "c", min_gpus=8)
    core.submit("secret-c", 8, "c", job_class="critical")
    core.stop("shrunk")
    core.launch("shrunk")
    core.launch("secret-c")


def displace(core):
    core.run("pen", 8, "d", kind="slice")
    core.run("yields", 8, "", slice="pen")
    core.submit("displaced", 8, "", slice="pen", priority=5)
    core.stop("yields")
    core.launch("displaced")
    core.submit("secret-d", 8, "d", job_class="critical")
    core.stop("displaced")
    core.stop("pen")
    core.launch("secret-d")


def drain_slice(core):
    core.run("yard", 8, "e", kind="slice")
    core.run("drained", 8, "", slice="yard")
    core.do(Drain(ACTOR, "e", True))
    core.stop("drained")
    core.stop("yard")


def halt_after_crash(core):
    core.serve("crashes", "f")
    core.stop("crashes-1", "failed")
    core.wait(0.6)


def halt_after_eviction(core):
    """The new replica exits by itself as it is evicted, so its back-off and then the halt quote that."""
    core.serve("evicted", "g")
    core.submit("secret-g", 8, "g", job_class="critical")
    core.stop("evicted-1", "finished")
    core.wait(0.6)


def claim(core):
    core.run("secret-h", 8, "h", checkpoint_grace_s=30)
    core.hear(CheckpointPolled("h", core.attempt("secret-h").id))
    core.run("own", 8, "h", checkpoint_grace_s=30)
    core.submit("claims", 16, "h", job_class="critical")


def fail_fabric(core):
    core.submit("switched", 16, "ij", spine_gbps=100)
    core.do(ReportFabric(core.state.fabric.version, "the secret slice's mirror is stuck"))
    core.stop("switched")


def play():
    classes = ("batch", "critical")
    racks = dict.fromkeys("abdefgij", (1,)) | dict.fromkeys("ch", (2,))
    core = HostileCore(
        region(
            **racks,
            tenants=(Tenant("lab", classes=classes), Tenant(RIVAL, classes=classes)),
            policy=Policy(min_run_s=0),
            switches=(switch({"i": 1, "j": 1}),),
        )
    )
    for scene in (
        *(preempt, preempt_within_tenant, shrink, displace, drain_slice),
        *(halt_after_crash, halt_after_eviction, claim, fail_fabric),
    ):
        scene(core)
    return core
