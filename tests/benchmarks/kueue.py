"""Kueue's own scheduler benchmark, run on Kueue and on a live Spanloom.

Kueue's runner submits the workloads, watches for their admission, and ends each when it has run its time.
The client here does the same through the gateway's API. Neither side runs a pod or a process.
"""

import asyncio
import contextlib
import csv
import json
import os
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import mean

import aiohttp
import click
import psutil
import yaml

from tests.benchmarks import kueue_work
from tests.benchmarks.live import live_region_from, peak_mb, request, submission
from tests.support.deployment import TOKEN
from tests.support.kube import programs

_CASES = ("baseline", "tas", "baseline-unpaced", "tas-unpaced")
_PATIENCE_S = 1800
_SAMPLE_EVERY_S = 0.5
_ENDING_CONNECTIONS = 64
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


class _Usage:
    """The CPU time of some processes from now on, their peak memory, and the machine's load meanwhile."""

    def __init__(self, processes):
        self._processes = processes
        self._before_s = {name: self._cpu_s(process) for name, process in processes.items()}
        self._cpu_s_since, self._peak_mb, self._loads = {}, {}, []

    def sample(self):
        self._loads.append(os.getloadavg()[0])
        for name, process in self._processes.items():
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
                self._cpu_s_since[name] = round(self._cpu_s(process) - self._before_s[name], 1)
                self._peak_mb[name] = round(peak_mb(process))

    def summary(self):
        return {"cpu_s": self._cpu_s_since, "peak_mb": self._peak_mb, "load": round(mean(self._loads), 1)}

    @staticmethod
    def _cpu_s(process):
        return sum(process.cpu_times()[:4])


def _run_kueue(config, source, built):
    """Timed by the runner's own record: from its first sight of a queue to the last change in one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "generator.yaml").write_text(yaml.safe_dump(config))
        (folder / "no-clusters").touch()
        command = [
            built / "runner",
            f"--minimalKueue={built / 'minimalkueue'}",
            f"--crds={source / 'config/components/crd/bases'}",
            f"--generatorConfig={folder / 'generator.yaml'}",
            f"--enableTAS={'topology' in config}",
            f"--timeout={_PATIENCE_S}s",
            f"--o={folder}",
        ]
        # Nothing is inherited, so the runner can find no cluster but the one that it starts.
        environment = {
            "KUBECONFIG": folder / "no-clusters",
            "KUBEBUILDER_ASSETS": programs(),
            "KUBEBUILDER_CONTROLPLANE_START_TIMEOUT": "180s",
            "HOME": folder,
            "TMPDIR": folder,
        }
        with (folder / "log").open("w") as log:
            runner = psutil.Popen(command, cwd=source, env=environment, stdout=log, stderr=subprocess.STDOUT)
        usage = _watch_runner(runner)
        if runner.wait():
            raise RuntimeError(f"Kueue's runner failed:\n{(folder / 'log').read_text()[-2000:]}")
        queues = yaml.load((folder / "summary.yaml").read_text(), yaml.BaseLoader)["clusterQueueClasses"]
        rows = list(csv.DictReader((folder / "wlStates.csv").read_text().splitlines()))
    began = min(datetime.fromisoformat(each["firstEventTime"]) for each in queues.values())
    ended = max(datetime.fromisoformat(each["lastEventTime"]) for each in queues.values())
    return {
        "finished": sum(int(row["ms to finish"]) > 0 for row in rows),
        "took_s": (ended - began).total_seconds(),
        "evictions": sum(int(row["num evictions"]) for row in rows),
        "mean_wait_s": mean(int(row["ms to admitted"]) for row in rows) / 1000,
        **usage.summary(),
    }


def _watch_runner(runner):
    """Returns the usage from the start of minimalkueue, by when the API server is up, to the runner's end."""
    children, usage = {}, None
    try:
        while runner.poll() is None:
            if usage:
                usage.sample()
            else:
                with contextlib.suppress(psutil.NoSuchProcess):
                    children = {each.name(): each for each in runner.children()}
                usage = _Usage(children) if "minimalkueue" in children else None
            time.sleep(_SAMPLE_EVERY_S)
    finally:
        for process in (runner, *children.values()):  # a runner that fails leaves its servers running
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    return usage


def _run_spanloom(config):
    with live_region_from(kueue_work.region_file(config)) as live:
        (edge,) = live.edges
        children = {each.pid: each for each in psutil.Process().children()}
        processes = {"gateway": children.pop(live.gateway.pid), "edge": children.pop(edge.pid)}
        (processes["nats"],) = children.values()
        usage = _Usage(processes)
        result = asyncio.run(_Client(live, kueue_work.streams(config)).run(usage))
        return result | usage.summary()


class _Client:
    """A job counts as admitted once its edge has started it, and as finished once its CPUs are free again."""

    def __init__(self, live, streams):
        self._live, self._streams = live, streams
        self._runs_s = {each.job["name"]: each.runs_s for stream in streams for each in stream.workloads}
        self._count = sum(len(stream.workloads) for stream in streams)
        self._submitted = {}  # by job: when, and its run time
        self._waits_s = {}  # by job, until its last start
        self._timers = {}  # by running job
        self._due = asyncio.Queue()
        self._placed, self._cancelled = set(), set()
        self._evictions = 0

    async def run(self, usage):
        since = self._live.call("GET", "/v1/audit/head")["sequence"]
        began_s = time.monotonic()
        async with asyncio.timeout(_PATIENCE_S), asyncio.TaskGroup() as tasks:
            for stream in self._streams:
                tasks.create_task(self._submit(stream))
            endless = [self._sample(usage), *(self._end_due() for _ in range(_ENDING_CONNECTIONS))]
            endless = [tasks.create_task(each) for each in endless]
            await self._follow(since)
            took_s = time.monotonic() - began_s
            for task in endless:
                task.cancel()
        usage.sample()
        return {
            "finished": len(self._cancelled),
            "took_s": took_s,
            "evictions": self._evictions,
            "mean_wait_s": mean(self._waits_s.values()),
        }

    async def _submit(self, stream):
        async with self._live.connect() as send:
            for workload in stream.workloads:
                await asyncio.sleep(stream.pause_s)
                await send(submission(workload.job))

    async def _end_due(self):
        async with self._live.connect() as send:
            while True:
                await send(request("DELETE", f"/v1/jobs/{await self._due.get()}"))

    async def _sample(self, usage):
        while True:
            usage.sample()
            await asyncio.sleep(_SAMPLE_EVERY_S)

    async def _follow(self, since):
        url = f"http://127.0.0.1:{self._live.api.port}/v1/events?since={since}"
        options = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": 2**22, "raise_for_status": True}
        async with aiohttp.request(
            "GET", url, headers={"Authorization": f"Bearer {TOKEN}"}, **options
        ) as log:
            async for line in log.content:
                if line.startswith(b"data: "):
                    for event in json.loads(line.removeprefix(b"data: "))["events"]:
                        self._note(event)
                    if len(self._cancelled) == self._count and not self._placed:
                        return
        raise RuntimeError("the event stream ended")

    def _note(self, event):
        match event:
            case {"type": "job.submitted.v1", "job": job, "spec": {"name": name}}:
                self._submitted[job] = time.monotonic(), self._runs_s[name]
            case {"type": "part.started.v1", "attempt": {"job": job}}:
                submitted_s, runs_s = self._submitted[job]
                self._placed.add(job)
                self._waits_s[job] = time.monotonic() - submitted_s
                self._timers[job] = asyncio.get_running_loop().call_later(runs_s, self._due.put_nowait, job)
            case {"type": "gang.stopped.v1", "attempt": {"job": job}} if job not in self._cancelled:
                self._evictions += 1
                self._forget_run(job)
            case {"type": "gang.released.v1", "attempt": {"job": job}}:
                self._placed.discard(job)
                self._forget_run(job)
            case {"type": "job.cancelled.v1", "job": job}:
                self._cancelled.add(job)
            case {"type": "job.failed.v1"}:
                raise RuntimeError(f"a job failed: {event}")

    def _forget_run(self, job):
        """An evicted job must run its whole time again, as it must in Kueue."""
        if timer := self._timers.pop(job, None):
            timer.cancel()


@click.command()
@click.argument("source", type=_FOLDER)
@click.argument("cases", nargs=-1, type=click.Choice(_CASES))
@click.option("--programs", "built", type=_FOLDER, help="The folder with Kueue's runner and minimalkueue.")
@click.option("--only", type=click.Choice(["kueue", "spanloom"]), help="Default: both.")
@click.option("--share", default=1.0, type=click.FloatRange(0, 1), help="Of the workloads, for a quick try.")
def main(source, cases, built, only, share):
    """Prints a line of JSON for each case and side. SOURCE is a checkout of Kueue."""
    if only != "spanloom" and not built:
        raise click.UsageError("give --programs, or --only spanloom")
    sides = {"kueue": lambda config: _run_kueue(config, source, built), "spanloom": _run_spanloom}
    for case in cases or _CASES:
        name, _, unpaced = case.partition("-")
        path = source / "test/performance/scheduler/configs" / name / "generator.yaml"
        config = kueue_work.variant(yaml.safe_load(path.read_text()), not unpaced, share)
        count = sum(len(each.workloads) for each in kueue_work.streams(config))
        for side in [only] if only else sides:
            result = sides[side](config)
            line = {
                "case": case,
                "side": side,
                "workloads": count,
                "least_s": kueue_work.least_time_s(config),
            }
            line |= {"per_s": count / result["took_s"], **result}
            click.echo(json.dumps({key: round(v, 1) if type(v) is float else v for key, v in line.items()}))


if __name__ == "__main__":
    main()
