"""Each alert fires on the series that it is for, and none on a healthy region. promtool evaluates them."""

import json
import re

import yaml

from tests.support.prometheus import promtool
from tests.support.up import REPOSITORY

RULES = REPOSITORY / "deploy/monitoring/alerts.yaml"
POOL = 'cluster="a",model="H100"'
LINK = 'cluster="a",peer="b"'
SOURCE = 'cluster="a",source="dcgm"'
# In promtool's notation, `a+bx120` starts at a and rises by b, each minute for two hours.
HEALTHY = {
    "gateway_leads{}": "1x120",
    "log_reachable{}": "1x120",
    "log_lag_records{}": "2x120",
    'append_seconds_bucket{le="1"}': "0+60x120",
    'append_seconds_bucket{le="3"}': "0+60x120",
    'append_seconds_bucket{le="+Inf"}': "0+60x120",
    "decide_errors_total{}": "0x120",
    "job_faults_total{}": "0x120",
    'webhook_messages_total{outcome="delivered"}': "0+1x120",
    'trouble{cause="cannot_write"}': "0x119 1",  # as while NATS elects a leader
    "store_used_bytes{}": "50x120",
    "store_limit_bytes{}": "100x120",
    "archive_lag_records{}": "200x120",
    "observations_set_aside_total{}": "4x109 0 4x9",  # a restart, and the replay
    'cluster_ready{cluster="a"}': "1x120",
    f"gpus{{{POOL}}}": "1000x120",
    f"unhealthy_gpus{{{POOL}}}": "10x120",
    f"scattered_gpus{{{POOL}}}": "50x120",
    f"telemetry_reads_total{{{SOURCE}}}": "0+10x120",
    f"telemetry_failures_total{{{SOURCE}}}": "0+1x120",
    f"spine_capacity_bytes_per_second{{{LINK}}}": "100x120",
    f"spine_reserved_bytes_per_second{{{LINK}}}": "80x120",
    'longest_wait_seconds{class="batch"}': "0+60x120",
    'longest_wait_seconds{class="inference"}': "5x120",
    'waiting_gpus{class="batch"}': "64x120",
    'released_gpus_total{ended_by="preempted"}': "0+1x120",
}
TROUBLES = [
    ("NoLeader", "gateway_leads{}", "0x120"),
    ("NoLeader", "gateway_leads{}", "1x60 stale"),
    ("LogUnreachable", "log_reachable{}", "0x120"),
    ("CannotDecide", 'trouble{cause="cannot_decide"}', "1x120"),
    ("CannotWrite", 'trouble{cause="cannot_write"}', "1x120"),
    ("CannotWrite", 'trouble{cause="no_leader"}', "1x120"),
    ("LogFull", 'trouble{cause="log_full"}', "1x120"),
    ("StoreFilling", "store_used_bytes{}", "80x120"),
    ("ArchiveBehind", "archive_lag_records{}", "0+100x120"),
    ("JobFaults", "job_faults_total{}", "0x110 1x10"),
    ("WebhooksLost", 'webhook_messages_total{outcome="refused"}', "0x110 1x10"),
    ("LogLagging", "log_lag_records{}", "0+10x120"),
    ("SlowWrites", 'append_seconds_bucket{le="1"}', "0+30x120"),
    ("DecisionFaults", "decide_errors_total{}", "0x110 1x10"),
    ("ObservationsSetAside", "observations_set_aside_total{}", "4x110 5x10"),
    ("ClusterNotReady", 'cluster_ready{cluster="a"}', "0x120"),
    ("UnhealthyGpus", f"unhealthy_gpus{{{POOL}}}", "60x120"),
    ("TelemetryFailing", f"telemetry_failures_total{{{SOURCE}}}", "0+9x120"),
    ("SpineFull", f"spine_reserved_bytes_per_second{{{LINK}}}", "95x120"),
    ("UrgentJobWaits", 'longest_wait_seconds{class="inference"}', "0+60x120"),
    ("Fragmented", f"scattered_gpus{{{POOL}}}", "150x120"),
    ("EvictionStorm", 'released_gpus_total{ended_by="preempted"}', "0+10x120"),
]


def case(series, *alerts):
    named = {"spanloom_" + re.sub(r"\{", '{job="west",', name): values for name, values in series.items()}
    firing = [{"labels": f'{{alertname="Spanloom{alert}"}}', "value": 1} for alert in alerts]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in named.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "2h", "exp_samples": firing}],
    }


def test_each_trouble_fires_its_alert_and_no_other(tmp_path):
    alerts = {
        rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    }
    assert alerts == {f"Spanloom{alert}" for alert, *_ in TROUBLES}
    cases = [case(HEALTHY), *(case(HEALTHY | {name: values}, alert) for alert, name, values in TROUBLES)]
    unlimited = {name: values for name, values in HEALTHY.items() if name != "store_limit_bytes{}"}
    cases += [case(unlimited), case(unlimited | {"store_used_bytes{}": "90e9x120"}, "StoreFilling")]
    (tmp_path / "cases.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    promtool("test", "rules", tmp_path / "cases.json")
