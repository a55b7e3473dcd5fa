import pytest

from spanloom_schemas.errors import InputError
from spanloom_schemas.hostlist import expand


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("login", "login"),
        ("z1,a1,z1", "z1 a1 z1"),
        ("n[7,1-2]", "n7 n1 n2"),
        ("n[008-010]", "n008 n009 n010"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[0-1,00]", "n0 n1 n00"),
        ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
        ("n1[0-1]5", "n105 n115"),
        ("0x00ff,007", "0x00ff 007"),
        (" a[1, 3], b c,", "a1 a3 b c"),
    ],
)
def test_names_keep_their_order_and_padding(text, names):
    assert expand(text) == names.split()


def test_a_padded_range_may_outgrow_its_width():
    assert expand("n[01-100]") == [f"n{number:02}" for number in range(1, 101)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" , ", "empty"),
        ("n[1-3", "unmatched"),
        ("n1-3]", "unmatched"),
        ("n[[1]]", "nested"),
        ("n[]", "number or a range"),
        ("n[a-c]", "number or a range"),
        ("n[3-1]", "backwards"),
        ("@compute", "'@'"),
        ("n[1-3]!n2", "'!'"),
        ("n" * 252 + "[9-10]", "253 characters"),
        ("n[0-999999999999999999]", "more than 1,000,000"),
        ("a[0-9999]b[0-9999]c[0-9999]", "more than 1,000,000"),
        ("a[1-600000],b[1-600000]", "more than 1,000,000"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        expand(text)
