"""Each command says what is wrong with a file of a kind that it does not read."""

import subprocess
import sys

import pytest

SACCT = "JobID|Submit|Elapsed|AllocTRES\n1|2026-01-01T00:00:00|01:00:00|cpu=8,gres/gpu=8\n"


@pytest.mark.parametrize(
    ("command", "text", "said"),
    [
        ("inspect", "#!/bin/sh\ntrain\n", "a script with no #SBATCH options"),
        ("inspect", SACCT, "goes to `spanloom simulate`"),
        ("plan", SACCT, "not a job file, a Kubernetes manifest or an sbatch script"),
        ("simulate", SACCT.replace("01:00:00", "long"), "line 2, column 'Elapsed'"),
    ],
)
def test_the_message_is_about_the_files_own_kind(tmp_path, command, text, said):
    (tmp_path / "file.txt").write_text(text)
    (tmp_path / "region.yaml").write_text("region: r\nclusters: [{name: a}]\n")
    region = ["--region", "region.yaml"] if command == "plan" else []
    words = [sys.executable, "-m", "spanloom", command, "file.txt", *region]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
