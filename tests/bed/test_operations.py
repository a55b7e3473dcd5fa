"""What an operator does to the releases."""

import json

from tests.bed.machines.layout import HALL_B
from tests.bed.region import REGION, get, helm, kubectl, wait_until


def test_an_upgrade_with_an_edited_region_file_keeps_an_applied_quota(region):
    def borrower():
        tenant = region.get("/v1/tenants")["tenants"][1]
        return tenant["weight"], tenant["ceiling"]

    def with_borrower(**keys):
        return REGION | {"tenants": [REGION["tenants"][0], {"name": "borrower"} | keys]}

    region.user.run("apply", region.user.write("quota.json", with_borrower(ceiling={"gpus": 32})))
    region.install_gateway(with_borrower(weight=2))
    wait_until(lambda: borrower()[0] == 2)
    assert borrower() == (2, {"gpus": 32})


def test_doctor_passes_in_the_edges_pod_and_reads_the_kubelets_for_an_administrator(region):
    def verdicts(text):
        return {finding["check"]: finding for finding in json.loads(text)["findings"]}

    command = "spanloom", "doctor", "/etc/spanloom/edge.yaml", "--json"
    found = verdicts(kubectl(HALL_B, "exec", "deploy/spanloom-edge", "--", *command))
    assert found["permissions"]["verdict"] == found["nats"]["verdict"] == "ok"

    (region.folder / "edge.yaml").write_text(get(HALL_B, "configmap/spanloom-edge")["data"]["edge.yaml"])
    options = f"--kubeconfig={HALL_B.kubeconfig}", "--service-account=spanloom-edge", "--json"
    found = verdicts(region.user.run("doctor", "edge.yaml", *options).stdout)
    assert "topologyManagerPolicy is none" in found["kubelets"]["message"]


def test_a_job_outlives_its_edges_release_and_the_next_one_adopts_it(region):
    job = region.train("orphan", gpus=8, clusters=["hall-b"])
    helm(HALL_B, "uninstall", "spanloom-edge")
    job.wait_for_steps(run=0)
    region.install_edge(HALL_B)
    assert len(job.finish()["runs"]) == 1
