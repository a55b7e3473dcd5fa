import pytest

from spanloom_edge.probes.detect import parse_wiring
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Distance, Nic, Wiring
from tests.support.dumps import NCCL_XML

PIX, PXB, PHB, NODE, SYS = Distance


def system(*devices):
    return f'<system version="1"><cpu numaid="-1">{"".join(devices)}</cpu></system>'


def gpu(bus, dev, links=""):
    return f'<pci busid="0000:{bus}:00.0"><gpu dev="{dev}">{links}</gpu></pci>'


def test_gpus_come_in_their_own_order_with_only_the_rdma_nics():
    assert parse_wiring(NCCL_XML) == Wiring(
        gpus=3,
        islands=((1, 2),),
        numa=(1, 0, 0),
        cpu_lists=("4-7", "0-3,40-43", "0-3,40-43"),
        nics=(Nic("mlx5_3", (1, 2), (SYS, PXB, PXB)), Nic("mlx5_9", (0,), (NODE, SYS, SYS))),
        fast_links=((0, 0, 0), (0, 0, 4), (0, 4, 0)),
        distances=((PIX, SYS, SYS), (SYS, PIX, PIX), (SYS, PIX, PIX)),
    )


def test_a_cpu_mask_is_folded_into_ranges_and_single_cpus():
    assert parse_wiring(NCCL_XML.replace("000000f0", "1,80000e05")).cpu_lists[0] == "0,2,9-11,31-32"


def test_gpus_that_share_a_number_come_in_bus_order():
    assert parse_wiring(NCCL_XML.replace('dev="1"', 'dev="0"')).numa == (0, 0, 1)


def test_nvswitches_join_all_their_gpus():
    links = "".join(f'<nvlink target="0000:f{n}:00.0" count="{n}" tclass="0x068000"/>' for n in (4, 5))
    wiring = parse_wiring(system(gpu("01", 0, links), gpu("02", 1), gpu("03", 2, links)))
    assert (wiring.islands, wiring.fast_links[0]) == (((0, 2),), (0, 0, 9))


def test_links_to_the_gpu_itself_or_to_a_cpu_leave_islands_unknown():
    to_cpu = '<nvlink target="0000:ff:00.0" count="3" tclass="0x068001"/>'
    to_self = '<nvlink target="0000:01:00.0" count="12" tclass="0x030200"/>'
    wiring = parse_wiring(system(gpu("01", 0, to_self + to_cpu), gpu("02", 1, to_cpu)))
    assert (wiring.islands, wiring.fast_links, wiring.numa, wiring.cpu_lists) == (None, None, None, None)


def test_a_clouds_file_marks_devices_by_class_alone():
    wiring = parse_wiring(
        system(
            '<pci busid="0002:00:00.0" class="0x120000" vendor="0x1002"/>',
            '<pci busid="0003:00:00.0" class="0x030000" vendor="0x1a03"/>',  # the console's VGA chip
            '<pci busid="0004:00:00.0" class="0x020000"/>',
            '<pci busid="0005:00:00.0" class="0x020700"/>',
        )
    )
    assert (wiring.gpus, wiring.nics) == (1, (Nic("NIC0", (0,), (NODE,)),))


def test_fused_nics_are_listed_one_by_one():
    wiring = parse_wiring(NCCL_XML.replace("mlx5_3", "mlx5_3+mlx5_4"))
    assert [nic.name for nic in wiring.nics] == ["mlx5_3", "mlx5_4", "mlx5_9"]


def test_only_the_first_host_of_an_nvlink_domain_is_read():
    hosts = "".join(f'<cpu host_hash="{host}" numaid="{host}">{gpu("01", 0)}</cpu>' for host in (3, 4))
    assert parse_wiring(f"<system>{hosts}</system>").numa == (3,)


def test_a_declaration_and_comments_are_skipped():
    preamble = '<?xml version="1.0" encoding="utf-16"?>\n<!-- made with --dump; see <system> -->\n'
    assert parse_wiring(preamble + NCCL_XML) == parse_wiring(NCCL_XML)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (system('<pci busid="0000:01:00.0"/>'), "line 1: no device is marked as a GPU"),
        (system(*(gpu(f"{n:02x}", n) for n in range(65))), "line 1: the dump has 65 GPUs"),
        (system("<pci>" * 100 + "</pci>" * 100), "line 1: elements are nested"),
        ('<!DOCTYPE s [<!ENTITY e "x">]>\n' + system("&e;"), "line 2: .*undefined entity"),
        ("$ cat topo.xml\n" + NCCL_XML.replace('dev="1"', 'dev="one"'), "line 9: `dev` of <gpu>"),
        (NCCL_XML.replace('busid="0000:12', 'busid="0000:11'), "line 7: a second GPU"),
        (NCCL_XML.replace("000000f0", "all"), "line 18: `affinity`"),
        (NCCL_XML.removesuffix("\n</system>\n"), "line 21: the XML is cut short"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(text, error):
    with pytest.raises(InputError, match=error):
        parse_wiring(text)


def test_of_nics_behind_several_switches_the_nearest_is_the_fewest_hops_away():
    def switch(bus, *below):
        return f'<pci busid="0000:{bus}:00.0" class="0x060400">{"".join(below)}</pci>'

    def nic(bus, name):
        return f'<pci busid="0000:{bus}:00.0"><nic><net name="{name}" port="1"/></nic></pci>'

    left = switch(11, switch(12, gpu(13, 0)), switch(14, nic(15, "left")))
    right = switch(21, switch(22, gpu(23, 1)), switch(24, nic(25, "right")))
    assert parse_wiring(system(switch(10, left, right))).nics == (
        Nic("left", (0,), (PXB, PXB)),
        Nic("right", (1,), (PXB, PXB)),
    )
