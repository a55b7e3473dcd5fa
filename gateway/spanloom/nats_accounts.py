"""The `accounts` block of a region's NATS servers. The gateway's chart renders the same.

Each edge has an account of its own, because permissions do not cover reply subjects: in a shared account,
an edge could have an acknowledgement stored among the gateway's decisions.
"""

import json
from collections.abc import Mapping

from spanloom_schemas.wire.subjects import Subjects, monitor_subject

GATEWAY = "gateway"

_Entries = list[dict[str, object]]


def edge_account(cluster: str) -> str:
    return f"edge-{cluster}"


def accounts_block(subjects: Subjects, gateway_password: str, edge_passwords: Mapping[str, str]) -> str:
    """`edge_passwords` are by cluster. NATS reads JSON, which leaves no doubt about quoting."""
    edges = {edge_account(cluster): password for cluster, password in edge_passwords.items()}
    passwords = {GATEWAY: gateway_password} | edges
    exports: dict[str, _Entries] = {name: [] for name in passwords}
    imports: dict[str, _Entries] = {name: [] for name in passwords}
    for cluster in edge_passwords:
        edge = edge_account(cluster)
        for kind, subject, exporter, importer in (
            ("stream", subjects.assignments(cluster), GATEWAY, edge),
            ("service", subjects.observations(cluster), GATEWAY, edge),
            ("service", subjects.heartbeats(cluster), GATEWAY, edge),
            ("service", subjects.worker_logs(cluster), edge, GATEWAY),
            ("service", monitor_subject(subjects, cluster), edge, GATEWAY),
        ):
            exports[exporter].append({kind: subject, "accounts": [importer]})
            imports[importer].append({kind: {"account": exporter, "subject": subject}})
    accounts = {
        name: {
            "jetstream": "enabled" if name == GATEWAY else "disabled",
            "users": [{"user": name, "password": password}],
            "exports": exports[name],
            "imports": imports[name],
        }
        for name, password in passwords.items()
    }
    return f"accounts: {json.dumps(accounts, indent=2)}\n"
