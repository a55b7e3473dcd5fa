import random

from spanloom_gateway.core.state.resources import Tally, add


def test_a_tally_gives_the_plain_sum_however_seldom_it_is_read():
    rng, tally, expected, held = random.Random(1), Tally(), {}, []
    shared = [{"gpus": 1000 * size, "cpus": size % 3 + 1} for size in range(1, 50)]
    for _ in range(3000):
        if held and rng.random() < 0.5:
            amounts, times = held.pop(rng.randrange(len(held))), -1
        else:
            amounts, times = rng.choice([rng.choice(shared), {"memory_gib": rng.randint(1, 9)}]), 1
            held.append(amounts)
        tally.add(amounts, times)
        add(expected, amounts, times)
        if rng.random() < 0.005:
            assert tally.total() == expected
    for amounts in held:
        tally.add(amounts, -1)
    assert tally.total() == {}
