"""`after` against a running region."""

import json

NODES = [{"names": "n0", "profile": "hgx-h100", "at": {"rack": "r0"}}]
REGION = {"region": "small", "clusters": [{"name": "hall", "levels": ["rack"], "nodes": NODES}]}


def test_a_pipeline_in_one_file_runs_in_order_until_a_step_fails(user, tmp_path):
    user.up(user.write("region.json", REGION), "--data", "data")
    steps = [
        {"name": "report", "after": ["train"], "command": ["true"]},
        {"name": "train", "after": ["prepare"], "command": ["false"]},
        {"name": "prepare", "command": ["true"]},
    ]
    (path := tmp_path / "pipeline.yaml").write_text(
        "\n---\n".join(json.dumps(each | {"gpus": 1}) for each in steps)
    )
    user.run("submit", path)
    report = user.wait_for("report", "failed")
    assert report["runs"] == []
    assert report["reason"]["message"].startswith("it depends on train, which failed: ")
    (prepared,), (trained,) = (
        user.wait_for("prepare", "succeeded")["runs"],
        user.wait_for("train", "failed")["runs"],
    )
    assert prepared["end_s"] <= trained["start_s"]
