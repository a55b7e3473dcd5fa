"""Who may share a GPU on an edge."""

import pytest

from spanloom_edge.core.reconcile.ledger import Ledger
from spanloom_schemas.log.gang import Devices, PlacedPart
from spanloom_schemas.wire.assignments import Gang
from tests.support.edge_parts import INVENTORY, gang

PLAIN = {}
LAB, IN_LAB = {"slice": "lab", "is_slice": True}, {"slice": "lab"}
SHOP, IN_SHOP = {"slice": "shop", "is_slice": True}, {"slice": "shop"}


@pytest.mark.parametrize(
    ("first", "second", "may_share"),
    [
        (LAB, IN_LAB, True),
        (LAB, LAB, True),
        (IN_LAB, IN_LAB, False),
        (LAB, SHOP, False),
        (LAB, IN_SHOP, False),
        (LAB, PLAIN, False),
        (IN_LAB, PLAIN, False),
        (PLAIN, PLAIN, False),
    ],
)
def test_only_a_slice_shares_gpus_and_only_with_its_own(first, second, may_share):
    for one, other in ((first, second), (second, first)):
        ledger = Ledger(INVENTORY)
        assert not ledger.book(gang(gpus=(0, 1), **one)).conflicts
        conflicts = ledger.book(gang(gpus=(1, 2), **other)).conflicts
        expected = [] if may_share else ["GPU 1 of node n0 is held by another worker"]
        assert [reason.message for reason in conflicts.values()] == expected


def test_a_gpu_is_free_once_both_attempts_of_a_slice_and_its_job_have_left_it():
    ledger = Ledger(INVENTORY)
    for booking in [ledger.book(gang(**nesting)) for nesting in (LAB, IN_LAB, LAB)]:
        assert ledger.book(gang()).conflicts
        ledger.release(booking)
    assert not ledger.book(gang()).conflicts


def test_the_workers_of_a_slice_differ_in_size():
    placed = PlacedPart("a", [0, 1], ["n0", "n1"], [0, 1])
    uneven = Gang("lab", "default", 2, {}, placed, [Devices(tuple(range(8))), Devices((3,))], **LAB)
    ledger = Ledger(INVENTORY)
    assert ledger.book(uneven).by_node() == {"n0": 0xFF, "n1": 0b1000}
    assert not ledger.book(gang(("n1",), gpus=(2, 4))).conflicts
