"""An edited region file changes what was edited, and keeps what was applied."""

import pytest

from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.spec.region_merge import merge_edits
from tests.support.documents import parse_document


def region(keys):
    clusters = "" if "clusters" in keys else "clusters: [a, b],"
    return parse_document(f"{{name: west, {clusters} {keys}}}", RegionConfig)


def lab(keys=""):
    return f"tenants: [{{name: lab, {keys}}}]"


def link(gbps, latency_us=0):
    return f"spine: [{{between: [a, b], gbps: {gbps}, latency_us: {latency_us}}}]"


@pytest.mark.parametrize(
    ("old", "applied", "edited", "expected", "kept"),
    [
        (
            lab(),
            lab("ceiling: {gpus: 8}"),
            lab("weight: 2"),
            lab("weight: 2, ceiling: {gpus: 8}"),
            "ceiling.gpus",
        ),
        (
            lab("floor: {gpus: 8}"),
            lab(),
            lab("floor: {gpus: 8, cpus: 4}"),
            lab("floor: {cpus: 4}"),
            "floor.gpus",
        ),
        (
            lab("children: [{name: x}]"),
            lab("children: [{name: x}, {name: y}]"),
            lab("children: [{name: z}]"),
            lab("children: [{name: z}, {name: y}]"),
            "tenants.lab.children.y",
        ),
        ("", "policy: {min_run_s: 0}", "clusters: [a]", "clusters: [a], policy: {min_run_s: 0}", "min_run_s"),
        ("", "clusters: [a, b, c]", "clusters: [b, d]", "clusters: [b, d, c]", "clusters.c"),
        (lab("most_grace_s: 5"), lab(), lab("most_grace_s: 5, weight: 3"), lab("weight: 3"), "most_grace_s"),
        (link(100), link(400), link(100, 50), link(400, 50), "spine.a/b.gbps"),
    ],
)
def test_both_changes_hold_and_the_applied_one_is_named(old, applied, edited, expected, kept, caplog):
    assert merge_edits(region(old), region(edited), region(applied)) == region(expected)
    (message,) = caplog.messages
    assert "is kept" in message
    assert message.endswith(f"{kept}.")


@pytest.mark.parametrize(
    ("edited", "replaced"),
    [(lab("ceiling: {gpus: 4}"), "tenants.lab.ceiling.gpus"), ("tenants: [{name: ops}]", "tenants.lab")],
)
def test_where_both_changed_a_value_the_file_wins_and_says_so(edited, replaced, caplog):
    assert merge_edits(region(lab()), region(edited), region(lab("ceiling: {gpus: 8}"))) == region(edited)
    assert caplog.messages == [
        f"The region file's edits replace what `spanloom apply` had changed: {replaced}."
    ]


def test_a_file_that_has_caught_up_is_taken_as_it_is(caplog):
    edited = region(lab("weight: 2, ceiling: {gpus: 8}"))
    assert merge_edits(region(lab()), edited, region(lab("ceiling: {gpus: 8}"))) == edited
    assert not caplog.messages


@pytest.mark.parametrize(
    ("applied", "edited", "said"),
    [
        (lab("ceiling: {gpus: 8}"), lab("floor: {gpus: 9}"), r"\(tenants.lab.ceiling.gpus\).*floor is 9"),
        (f"{lab()}, {link(400)}", f"{lab()}, clusters: [a]", r"\(spine\).*unknown cluster"),
    ],
)
def test_changes_that_make_no_valid_region_together_are_refused(applied, edited, said):
    with pytest.raises(InputError, match=said):
        merge_edits(region(lab()), region(edited), region(applied))
