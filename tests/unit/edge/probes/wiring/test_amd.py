import pytest

from spanloom_edge.probes.detect import parse_wiring
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Wiring
from tests.support.dumps import AMD_SMI, AMD_SMI_JSON, ROCM_SMI, ROCM_SMI_BANDWIDTH, ROCM_SMI_JSON

DIRECT = ((0, 1, 0, 0), (1, 0, 1, 0), (0, 1, 0, 0), (0, 0, 0, 0))
COUNTED = ((0, 4, 0, 0), (4, 0, 1, 0), (0, 1, 0, 0), (0, 0, 0, 0))


@pytest.mark.parametrize("text", [ROCM_SMI, ROCM_SMI_JSON], ids=["text", "json"])
def test_weights_tell_direct_links_from_the_rest_of_a_hive(text):
    assert parse_wiring(text) == Wiring(gpus=4, islands=((0, 1, 2),), numa=(0, 0, 0, 1), fast_links=DIRECT)


@pytest.mark.parametrize(
    "text", [AMD_SMI, AMD_SMI_JSON, f'{{"gpu_data": {AMD_SMI_JSON}}}'], ids=["text", "json", "wrapped"]
)
def test_bandwidths_count_the_links(text):
    assert parse_wiring(text) == Wiring(gpus=4, islands=((0, 1, 2),), fast_links=COUNTED)


def test_rocm_smi_may_add_its_bandwidth_table():
    assert parse_wiring(ROCM_SMI + ROCM_SMI_BANDWIDTH).fast_links == COUNTED


def test_pcie_alone_is_known_to_have_no_islands():
    assert parse_wiring(ROCM_SMI.replace("XGMI", "PCIE")).islands == ()


def test_what_the_tool_could_not_read_is_unknown():
    assert parse_wiring(ROCM_SMI.replace("PCIE", "N/A").replace("Node: 1", "Node: -1")) == Wiring(gpus=4)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (ROCM_SMI.replace("GPU3  PCIE", "GPU3  XGMI"), "line 14: .* 3 and 0 is both PCIE and XGMI"),
        (
            ROCM_SMI.replace("GPU1  XGMI 0", "GPU1  0"),
            "line 12: expected the row of GPU1, with a cell for each GPU",
        ),
        (ROCM_SMI.partition("===== Link")[0], "line 7: the table of link types is missing"),
        (ROCM_SMI.partition("GPU[3]")[0], "line 19: the NUMA node of GPU3 is missing"),
        (ROCM_SMI * 2, "line 23: this table is repeated"),
        (ROCM_SMI_JSON.replace("type between DRM devices 1 and 2", ""), "GPUs 1 and 2 is missing"),
        (ROCM_SMI_JSON.replace("card1", "card0"), "'card0' is repeated"),
        (AMD_SMI.partition("LINK")[0], "line 6: the LINK TYPE TABLE is missing"),
        (AMD_SMI.replace("XGMI", "XGM", 1), "line 10: 'XGM' is not a link's type"),
        ("\n".join(AMD_SMI_JSON.split("\n")[:20]), "line 20: the JSON is cut short"),
        (AMD_SMI_JSON.replace('"gpu": 3', '"gpu": 4', 1), "the links of GPU 0"),
    ],
    ids=lambda value: value[:30],
)
def test_a_damaged_dump_is_refused_at_its_line(text, error):
    with pytest.raises(InputError, match=error):
        parse_wiring(text)
