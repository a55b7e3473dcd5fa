"""Models of two other schedulers' rules, which play a scenario and give runs as `spanloom simulate` does.

Neither is the program that it is named after. They count GPUs by cluster and node. A job takes whole nodes,
or part of the fullest node that has room, and spans clusters only if none could hold it. Jobs save and
restart as in the simulator. A victim always gets the time to save, and one that cannot save exits at once.
A job that loses a node is queued again at once, at its old place.

They leave out racks, islands, the spine, CPUs and memory, and the time to decide and to start pods, all of
which would only hold them back. They also leave out priorities, floors, nested tenants, elastic jobs, mixed
hardware and faults of less than a node.
"""

from bisect import insort
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count, islice
from math import inf
from operator import attrgetter

NODE_GPUS = 8
TIME_LIMIT_FACTOR = 2  # a job's time limit, over the time that it needs
USAGE_HALF_LIFE_S = 7 * 86400  # Slurm's default

_BY_ARRIVAL = attrgetter("number")


@dataclass(eq=False, slots=True)
class Job:
    number: int  # in order of arrival
    entry: dict
    tenant: str
    gpus: int
    left_s: float  # of work that is not saved
    runs: list = field(default_factory=list)  # those that have ended
    nodes: tuple = ()
    start_s: float = inf

    @property
    def restart_s(self):
        return self.entry.get("restart_s", 0) if self.runs else 0

    @property
    def needs_s(self):
        return self.restart_s + self.left_s


def shape(gpus):
    """How many nodes a job takes, and how many GPUs of each."""
    return max(gpus // NODE_GPUS, 1), min(gpus, NODE_GPUS)


class Pool:
    """The nodes, by number, with the healthy ones of each cluster filed by their free GPUs."""

    def __init__(self, region):
        self.names, self.clusters, self._cluster_of = [], [], []
        for index, cluster in enumerate(region["clusters"]):
            names = [name for group in cluster["nodes"] for name in group["names"]]
            self.clusters.append(range(len(self.names), len(self.names) + len(names)))
            self.names += names
            self._cluster_of += [index] * len(names)
        self.down = set()
        self._free = [NODE_GPUS] * len(self.names)
        self._with_free = [[*(set() for _ in range(NODE_GPUS)), set(nodes)] for nodes in self.clusters]
        self._widest = max(map(len, self.clusters))

    def spans(self, gpus):
        return gpus > self._widest * NODE_GPUS

    def fits(self, gpus):
        if gpus < NODE_GPUS:
            return any(any(cluster[gpus:]) for cluster in self._with_free)
        empty = [len(cluster[NODE_GPUS]) for cluster in self._with_free]
        return (sum(empty) if self.spans(gpus) else max(empty)) * NODE_GPUS >= gpus

    def find(self, gpus, avoiding=frozenset()):
        """The nodes that fit best, or none."""
        width, each = shape(gpus)
        for free in range(each, NODE_GPUS + 1):
            choices = [cluster[free] - avoiding for cluster in self._with_free]
            if self.spans(gpus):
                choices = [set().union(*choices)]
            if enough := [nodes for nodes in choices if len(nodes) >= width]:
                return tuple(sorted(min(enough, key=len))[:width])
        return ()

    def take(self, job):
        self._add(job.nodes, -min(job.gpus, NODE_GPUS))

    def release(self, job):
        self._add(job.nodes, min(job.gpus, NODE_GPUS))

    def set_health(self, node, is_healthy):
        """The node must be empty."""
        empty = self._with_free[self._cluster_of[node]][NODE_GPUS]
        source, target = (self.down, empty) if is_healthy else (empty, self.down)
        source.discard(node)
        target.add(node)

    def _add(self, nodes, gpus):
        for node in nodes:
            with_free = self._with_free[self._cluster_of[node]]
            with_free[self._free[node]].remove(node)
            self._free[node] += gpus
            with_free[self._free[node]].add(node)


class Model:
    """The clock, the jobs and their runs. A subclass keeps the queue, and decides who starts."""

    def __init__(self, scenario):
        self.scenario, self.pool, self.now_s = scenario, Pool(scenario["region"]), 0
        self.weights = {each["name"]: each.get("weight", 1) for each in scenario["region"]["tenants"]}
        self.held = Counter()  # GPUs by tenant
        self.running = {tenant: {} for tenant in self.weights}  # ordered sets, oldest first
        self.on_node = [{} for _ in self.pool.names]
        self._vacated_s = [0] * len(self.pool.names)  # when each node's last victim will have saved
        self._events, self._order = [], count()

    def enqueue(self, job):
        raise NotImplementedError

    def schedule(self):
        raise NotImplementedError

    def recover(self, job):
        self.enqueue(job)

    def play(self):
        jobs = []
        for number, entry in enumerate(sorted(self.scenario["jobs"], key=lambda entry: entry["at_s"])):
            spec = entry["job"]
            if spec["gpus"] > NODE_GPUS and spec["gpus"] % NODE_GPUS:
                raise ValueError(f"{spec['name']} asks for {spec['gpus']} GPUs, which is not whole nodes")
            jobs.append(Job(number, entry, spec["tenant"], spec["gpus"], entry["runs_s"]))
            self._at(entry["at_s"], self.enqueue, jobs[-1])
        for event in self.scenario["events"]:
            node = self.pool.names.index(event["node"])
            self._at(event["at_s"], self._set_health, node, event["health"] == "healthy")
        while self._events:
            self.now_s = self._events[0][0]
            while self._events and self._events[0][0] == self.now_s:
                _, _, action, arguments = heappop(self._events)
                action(*arguments)
            self.schedule()
        return {"jobs": [_record(job) for job in jobs]}

    def start(self, job, nodes):
        """The job has the nodes from now on, and runs when the victims on them have saved."""
        job.nodes, job.start_s = nodes, max(self.now_s, *(self._vacated_s[node] for node in nodes))
        self.pool.take(job)
        self.held[job.tenant] += job.gpus
        self.running[job.tenant][job] = None
        for node in nodes:
            self.on_node[node][job] = None
        self._at(job.start_s + job.needs_s, self._finish, job, nodes)

    def evict(self, job):
        saves = "checkpoint_s" in job.entry and self.now_s > job.start_s
        gone_s = self.now_s + (job.entry["checkpoint_s"] if saves else 0)
        for node in job.nodes:
            self._vacated_s[node] = max(self._vacated_s[node], gone_s)
        self._end(job, "preempted", gone_s, self._worked_s(job) if saves else self._saved_s(job))
        self._at(gone_s, self.enqueue, job)

    def _at(self, at_s, action, *arguments):
        heappush(self._events, (at_s, next(self._order), action, arguments))

    def _worked_s(self, job):
        return max(self.now_s - job.start_s - job.restart_s, 0)

    def _saved_s(self, job):
        worked_s = self._worked_s(job)
        return worked_s - worked_s % job.entry.get("checkpoint_every_s", inf)

    def _finish(self, job, nodes):
        if job.nodes is nodes:  # otherwise that run was stopped
            self._end(job, "finished", self.now_s, job.left_s)

    def _set_health(self, node, is_healthy):
        hit = [] if is_healthy else list(self.on_node[node])
        for job in hit:
            self._end(job, "fault", self.now_s, self._saved_s(job))
        if hit or not self.on_node[node]:
            self.pool.set_health(node, is_healthy)
        for job in hit:
            self.recover(job)

    def _end(self, job, ended_by, end_s, kept_s):
        if end_s > job.start_s or ended_by == "finished":
            gpus = list(range(min(job.gpus, NODE_GPUS)))  # only their number means anything
            workers = [{"node": self.pool.names[node], "gpus": gpus} for node in job.nodes]
            job.runs.append(
                {"start_s": job.start_s, "end_s": end_s, "ended_by": ended_by, "workers": workers}
            )
        self.pool.release(job)
        self.held[job.tenant] -= job.gpus
        del self.running[job.tenant][job]
        for node in job.nodes:
            del self.on_node[node][job]
        job.nodes, job.left_s = (), job.left_s - kept_s


def _record(job):
    state = "succeeded" if job.runs and job.runs[-1]["ended_by"] == "finished" else "queued"
    return {"name": job.entry["job"]["name"], "state": state, "runs": job.runs}


class YoungestFirst(Model):
    """Kueue's fair sharing: one cohort, with a best-effort FIFO queue for each tenant.

    The cohort owns all the quota, so a tenant's share is its GPUs over its weight. The lowest share is served
    first. Victims come from the highest share, the latest admitted first, whatever they have not saved.
    Nothing is reserved for a job that can neither fit nor preempt.

    The only strategy is `LessThanOrEqualToFinalShare`. Kueue's default adds `LessThanInitialShare`, which
    lets a small job stop a wide one, as nominal quotas do. Either lowers its goodput.
    """

    def __init__(self, scenario):
        super().__init__(scenario)
        self._queues = defaultdict(list)  # by tenant and size, as jobs alike in both fail alike

    def enqueue(self, job):
        insort(self._queues[job.tenant, job.gpus], job, key=_BY_ARRIVAL)

    def recover(self, job):
        """As with Kueue's hot swap, a free node takes the place of the lost one before anyone else asks."""
        if nodes := self.pool.find(job.gpus):
            self.start(job, nodes)
        else:
            self.enqueue(job)

    def schedule(self):
        queues = [queue for queue in self._queues.values() if queue]
        while queues:
            shares = self._shares()
            queues.sort(key=lambda queue: (shares[queue[0].tenant], queue[0].number), reverse=True)
            while queues and not self._make_room(queues[-1][0]):
                queues.pop()
            if queues:
                job = queues[-1].pop(0)
                self.start(job, self.pool.find(job.gpus))
                queues = [queue for queue in queues if queue]

    def _shares(self):
        return {tenant: self.held[tenant] / weight for tenant, weight in self.weights.items()}

    def _make_room(self, job):
        if self.pool.fits(job.gpus):
            return True
        victims = self._victims(job)
        for victim in victims:
            self.evict(victim)
        return bool(victims)

    def _victims(self, job):
        """Takes candidates until the job fits, then spares those that it can, from the last to the first."""
        taken, victims = [], []
        for candidate in self._candidates(job):
            self.pool.release(candidate)
            taken.append(candidate)
            if self.pool.fits(job.gpus):
                break
        is_enough = self.pool.fits(job.gpus)
        for candidate in reversed(taken):
            self.pool.take(candidate)
            if is_enough and not self.pool.fits(job.gpus):
                self.pool.release(candidate)
                victims.append(candidate)
        for victim in victims:
            self.pool.take(victim)
        return victims

    def _candidates(self, job):
        """The running jobs whose tenants, without them, would still have the share that the job's would."""
        held = self.held.copy()
        claim = (held[job.tenant] + job.gpus) / self.weights[job.tenant]
        youngest_first = {tenant: reversed(jobs) for tenant, jobs in self.running.items()}
        shares = self._shares()
        while shares and shares[tenant := max(shares, key=shares.get)] > claim:
            if not (candidate := next(youngest_first[tenant], None)):
                del shares[tenant]
            elif (final := (held[tenant] - candidate.gpus) / self.weights[tenant]) >= claim:
                held[tenant], shares[tenant] = held[tenant] - candidate.gpus, final
                yield candidate


class StrictBackfill(Model):
    """Slurm's backfill, with no preemption. Tenants go by their decayed usage over their weight.

    The first job that cannot start reserves whole nodes, for when the time limits say they will be free. A
    later job starts only if it keeps off them, or its own limit ends by then. Slurm also reserves for the
    jobs behind the first, and looks at only so many, every 30 s. This looks at all, at every event.
    """

    def __init__(self, scenario):
        super().__init__(scenario)
        self._queues = {tenant: [] for tenant in self.weights}
        self._limits_s = {}
        self._usage, self._charged, self._charged_s = Counter(), Counter(), 0

    def enqueue(self, job):
        self._limits_s[job] = TIME_LIMIT_FACTOR * job.needs_s
        insort(self._queues[job.tenant], job, key=_BY_ARRIVAL)

    def schedule(self):
        self._charge()
        tenants = sorted(self._queues, key=lambda tenant: self._usage[tenant] / self.weights[tenant])
        waiting = iter([job for tenant in tenants for job in self._queues[tenant]])
        for job in waiting:
            if not self._try(job):
                self._backfill(job, waiting)
                break
        self._charged = self.held.copy()

    def _charge(self):
        elapsed_s, self._charged_s = self.now_s - self._charged_s, self.now_s
        for tenant in self.weights:
            self._usage[tenant] *= 0.5 ** (elapsed_s / USAGE_HALF_LIFE_S)
            self._usage[tenant] += self._charged[tenant] * elapsed_s

    def _try(self, job, avoiding=frozenset()):
        if nodes := self.pool.find(job.gpus, avoiding):
            self._queues[job.tenant].remove(job)
            self.start(job, nodes)
        return bool(nodes)

    def _backfill(self, head, waiting):
        if not self.pool.fits(1):
            return
        at_s, reserved = self._reservation(head)
        failed_outside, failed_anywhere = set(), set()  # sizes
        for job in waiting:
            if job.gpus not in failed_outside:
                if self._try(job, reserved):
                    continue
                failed_outside.add(job.gpus)
            may_try = job.gpus not in failed_anywhere and self.now_s + self._limits_s[job] <= at_s
            if may_try and not self._try(job):
                failed_anywhere.add(job.gpus)

    def _reservation(self, job):
        """The earliest time at which the job is sure of its nodes, and the nodes."""
        width, _ = shape(job.gpus)
        free_s = [
            max([each.start_s + self._limits_s[each] for each in jobs]) if jobs else self.now_s
            for jobs in self.on_node
        ]
        best = inf, frozenset()
        for nodes in [range(len(free_s))] if self.pool.spans(job.gpus) else self.pool.clusters:
            healthy = sorted((node for node in nodes if node not in self.pool.down), key=free_s.__getitem__)
            if len(healthy) >= width and (at_s := free_s[healthy[width - 1]]) < best[0]:
                # Where there is a choice, the nodes that are free soonest are left for others.
                in_time = (node for node in reversed(healthy) if free_s[node] <= at_s)
                best = at_s, frozenset(islice(in_time, width))
        return best
