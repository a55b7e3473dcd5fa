import random

from spanloom_edge.core.instructions import Hold, Vet
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.wire.assignments import Program, Step
from spanloom_schemas.wire.pages import decode_page, encode_pages
from tests.support.edge_parts import INVENTORY, delta, gang, part, whole


def test_a_part_is_vetted_on_gpus_that_are_taken_and_books_none():
    core, asked = Reconciler("a", INVENTORY), part("asked", Step.HOLD, gang(gpus=(1, 2)))
    core.assign(whole(1, part("victim", Step.HOLD)), 0)
    assert core.assign(delta(1, 2, to_vet=[asked]), 0) == [Vet(asked)]
    other = part("other", Step.HOLD, gang(gpus=(2,)))
    assert core.assign(delta(2, 3, other), 0) == [Hold(other)]


def test_a_node_that_the_edge_lacks_is_refused_before_the_backend_sees_it():
    asked = part("asked", Step.HOLD, gang(nodes=("n0", "gone")))
    (answer,) = Reconciler("a", INVENTORY).assign(whole(1, to_vet=[asked]), 0)
    assert (answer.reason.code, answer.nodes, answer.lasting) == ("unknown_node", ("gone",), False)


def test_questions_too_large_for_one_message_each_arrive_once():
    program = Program(command=(random.Random(0).randbytes(200_000).hex(),))
    asked = [part(f"job{at}", Step.HOLD, gang(program=program)) for at in range(3)]
    core, pages = Reconciler("a", INVENTORY), list(encode_pages(whole(1, to_vet=asked), shares=True))
    assert len(pages) > 1
    assert [effect for page in pages for effect in core.assign(decode_page(page), 0)] == list(map(Vet, asked))
