"""What a 4,096-GPU booking costs the goodput workload: `python -m tests.benchmarks.booked_goodput [SEED]`.

The workload gains a tenant with one more of its widest jobs, which arrives at a set time. It is played twice:
with the job left to the queue, and with its GPUs booked some hours before.
"""

import json

import click

from tests.benchmarks.goodput import SUITE, Workload

HOUR_S = 3600
GPUS, FROM_S, RUNS_S = 4096, 72 * HOUR_S, 8 * HOUR_S
LAUNCH = {
    "job": {
        "name": "launch",
        "tenant": "guest",
        "gpus": GPUS,
        "parallelism": {"tensor": 8, "pipeline": 4, "data": GPUS // 32},
        "spine_gbps": 800,
    },
    "at_s": FROM_S,
    "runs_s": RUNS_S,
    "checkpoint_s": 40,
    "checkpoint_every_s": 900,
    "restart_s": 300,
}


def play(workload, seed, with_faults, notice_s):
    """With no `notice_s`, nothing is booked."""
    scenario = workload.scenario(seed, with_faults)
    scenario["region"]["tenants"].append({"name": "guest"})
    scenario["jobs"].append(LAUNCH)
    if notice_s:
        entry = {"name": "launch", "from_s": FROM_S, "to_s": FROM_S + RUNS_S + HOUR_S}
        booking = {"tenant": "guest", "gpus": GPUS}
        scenario["events"].append({"at_s": FROM_S - notice_s, "calendar": entry | {"booking": booking}})
    schedule, score = workload.play("spanloom", scenario)
    return {"late_s": schedule.start_s("launch") - FROM_S, "runs": len(schedule.runs["launch"])} | score


@click.command()
@click.argument("seed", type=int, default=1)
@click.option("--faults", is_flag=True)
@click.option("--notice-h", multiple=True, type=float, default=(0, 24), help="Repeatable. 0 books nothing.")
@click.option("--suite", default=SUITE, type=type(SUITE), help="The acceptance suite's folder.")
def main(seed, faults, notice_h, suite):
    """Prints a line of JSON for each length of notice."""
    workload = Workload(suite)
    for hours in notice_h:
        case = {"seed": seed, "faults": faults, "notice_h": hours}
        click.echo(json.dumps(case | play(workload, seed, faults, hours * HOUR_S)))


if __name__ == "__main__":
    main()
