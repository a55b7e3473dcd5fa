import contextlib
import json
import random
import re

import pytest
from click.testing import CliRunner

from spanloom.cli import main
from spanloom_edge.probes.health.detect import parse_health
from spanloom_edge.probes.health.exporters import DCGM_SIGNALS
from spanloom_schemas.errors import InputError
from tests.support.health import CLOCKS, DBE, TEMP, XID, dcgm, ports, xid_line
from tests.support.up import REPOSITORY


def smi(*gpus):
    body = "".join(f'<gpu id="00000000:0{at}:00.0">\n{gpu}\n</gpu>\n' for at, gpu in enumerate(gpus))
    head = '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "v12.dtd">\n'
    return f"{head}<nvidia_smi_log>\n{body}</nvidia_smi_log>\n"


def tags(path, **leaves):
    text = "".join(f"<{tag}>{value}</{tag}>" for tag, value in leaves.items())
    for tag in reversed(path.split("/")):
        text = f"<{tag}>{text}</{tag}>"
    return text


def amd(gpu, prefix="", partition=0, **values):
    labels = f'gpu_id="{gpu}",gpu_partition_id="{partition}",hostname="m"'
    return "".join(f"{prefix}gpu_{name}{{{labels}}} {value}\n" for name, value in values.items())


@pytest.fixture
def inspect(tmp_path):
    def run(text, status=0):
        (file := tmp_path / "dump").write_text(text)
        result = CliRunner().invoke(main, ["inspect", str(file), "--json"])
        assert result.exit_code == status, result.output
        return result.output if status else json.loads(result.output)

    return run


ONE_GPU = {
    "double-bit error": (dcgm("n", {0: {DBE: 1}}, 1), "faulty"),
    "fatal XID": (dcgm("n", {0: {XID: 79}}, 1), "faulty"),
    "application's XID": (dcgm("n", {0: {XID: 13}}, 1), "healthy"),
    "renamed field": ('DCGM_FI_DEV_ROW_REMAP_FAILED{gpu="0"} 1\n', "faulty"),
    "lifetime count": ('DCGM_FI_DEV_ECC_DBE_AGG_TOTAL{gpu="0"} 4\n', "healthy"),
    "typed counter": (f'# TYPE {DBE} counter\n{DBE}{{gpu="0"}} 1 1700000000000\n', "faulty"),
    "thermal slowdown": (dcgm("n", {0: {CLOCKS: 0x44}}, 1), "throttled"),
    "not supported": (dcgm("n", {0: {DBE: 9223372036854775794, TEMP: 2147483634}}, 1), "healthy"),
    "nothing usable": (f'{TEMP}{{gpu="0"}} NaN\n{DBE}{{gpu="0"}} 9.223372036854776e+18\n', "unknown"),
    "MIG": (f'{XID}{{gpu="0",GPU_I_ID="1"}} 95\n{XID}{{gpu="0",GPU_I_ID="2"}} 31\n', "faulty"),
    "MIG, the higher XID harmless": (
        f'{XID}{{gpu="0",GPU_I_ID="1"}} 48\n{XID}{{gpu="0",GPU_I_ID="2"}} 94\n',
        "faulty",
    ),
    "AMD well": (amd(0, health=1, ecc_correct_total=900, junction_temperature=95), "healthy"),
    "AMD unhealthy": (amd(0, "amd_", health=0), "faulty"),
    "AMD partition": (amd(0, health=1) + amd(0, partition=1, health=0), "faulty"),
    "AMD ECC": (amd(0, health=1, ecc_uncorrect_total=1), "faulty"),
    "AMD hot": (amd(0, junction_temperature=104), "throttled"),
    "AMD blank": (amd(0, health=1, edge_temperature=65535, ecc_uncorrect_total=2**64 - 1), "healthy"),
    "volatile ECC": (smi(tags("ecc_errors/volatile", sram_uncorrectable_secded=1)), "faulty"),
    "Volta's ECC": (smi(tags("ecc_errors/volatile/double_bit", total=1)), "faulty"),
    "aggregate ECC": (
        smi(tags("ecc_errors/aggregate", dram_uncorrectable=7) + tags("temperature", gpu_temp="40 C")),
        "healthy",
    ),
    "failed remap": (smi(tags("remapped_rows", remapped_row_failure="Yes")), "faulty"),
    "reset wanted": (smi("<gpu_recovery_action>Reset</gpu_recovery_action>"), "faulty"),
    "lost": (smi(tags("temperature", gpu_temp="GPU is lost")), "faulty"),
    "old slowdown": (
        smi(tags("clocks_throttle_reasons", clocks_throttle_reason_hw_slowdown="Active")),
        "throttled",
    ),
    "power cap": (smi(tags("clocks_event_reasons", clocks_event_reason_sw_power_cap="Active")), "healthy"),
    "relative, cool": (
        smi(
            tags(
                "temperature", gpu_temp="33 C", gpu_temp_tlimit="54 C", gpu_temp_slow_tlimit_threshold="-2 C"
            )
        ),
        "healthy",
    ),
    "relative, hot": (
        smi(
            tags(
                "temperature", gpu_temp="89 C", gpu_temp_tlimit="-3 C", gpu_temp_slow_tlimit_threshold="-2 C"
            )
        ),
        "throttled",
    ),
    "below its own threshold": (
        smi(tags("temperature", gpu_temp="91 C", gpu_temp_slow_threshold="93 C")),
        "healthy",
    ),
    "all N/A": (smi(tags("temperature", gpu_temp="N/A")), "unknown"),
    "kernel, fatal": (xid_line("3b", 48) + xid_line("3b", 45), "faulty"),
    "kernel, harmless": (xid_line("3b", 31), "healthy"),
    "kernel, nonfatal link": (xid_line("3b", 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 04"), "healthy"),
    "kernel, rebooted since": (xid_line("3b", 79) + "[ 0.0] Linux version 6.8.0\n", "healthy"),
    "kernel, off the bus": ("kernel: NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.\n", "faulty"),
}


@pytest.mark.parametrize("name", ONE_GPU)
def test_a_gpu_is_judged(inspect, name):
    text, health = ONE_GPU[name]
    pasted = f"ann@n1:~$ dump\n{re.sub('(?m)^', '  ', text)}ann@n1:~$ ".replace("\n", "\r\n")
    for form in (text, pasted):
        (gpu,) = inspect(form)["gpus"]
        assert (gpu["gpu"], gpu["health"]) == (0, health)
        assert bool(gpu["reasons"]) == (health in ("faulty", "throttled"))


def test_gpus_are_listed_by_node_and_index(inspect):
    lines = (dcgm("b", gpus=11) + dcgm("a", gpus=1)).splitlines(keepends=True)
    found = [(gpu["node"], gpu["gpu"]) for gpu in inspect("".join(reversed(lines)))["gpus"]]
    assert found == [("a", 0), *(("b", gpu) for gpu in range(11))]


def test_one_active_port_keeps_a_nic_alive(inspect):
    text = ports("n", one=4, other=1) + ports("n", one=1).replace('port="1"', 'port="2"')
    assert [(nic["nic"], nic["health"]) for nic in inspect(text)["nics"]] == [
        ("one", "healthy"),
        ("other", "faulty"),
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (dcgm("n", gpus=1)[:-20], "line 4: the sample is cut short"),
        (f'{DBE}{{gpu="0"}} 0\n{DBE}{{gpu="1"}} 1,5\n', "line 2: the sample is cut short or damaged"),
        (smi("", "")[:-30], "the XML is cut short"),
        (smi(), "identifies no GPU"),
        (f'{DBE}{{switch="0"}} 1\n', "identifies no GPU"),
    ],
)
def test_a_damaged_dump_is_refused_at_its_line(inspect, text, complaint):
    assert complaint in inspect(text, status=2)


def test_no_damage_raises_anything_but_an_input_error():
    rng = random.Random(6)
    for text, _ in ONE_GPU.values():
        for _ in range(100):
            start = rng.randrange(len(text))
            junk = "".join(rng.choices('{}",=\\ \n<>&#-e9\x00²', k=rng.randrange(4)))
            with contextlib.suppress(InputError):
                parse_health(text[:start] + junk + text[start + rng.randrange(9) :])


def test_the_shipped_counters_are_all_that_the_rules_read_of_dcgm():
    lines = (REPOSITORY / "deploy/dcgm/counters.csv").read_text().splitlines()
    rows = [line.split(",") for line in lines if line and not line.startswith("#")]
    assert {len(row) for row in rows} == {3}
    assert {DCGM_SIGNALS[row[0]] for row in rows} == set(DCGM_SIGNALS.values())
