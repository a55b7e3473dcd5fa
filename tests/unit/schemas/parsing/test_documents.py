"""Bytes, YAML and JSON become the values that their authors meant, or a clear error."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import load_document, parse_json, read_text
from spanloom_schemas.spec.job import JobSpec, SecretRef
from spanloom_schemas.wire.sessions import SessionInput
from tests.support.documents import parse_document

JOB = "name: j\ngpus: 8\n"


def job(rest):
    return parse_document(JOB + rest, JobSpec)


def refusal(read, written):
    with pytest.raises(InputError) as caught:
        read(written, JobSpec)
    return str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["name: {0}\r\ngpus: 8\r\n", '{{"name": "{0}",\r\n\t"gpus": 8}}'])
@pytest.mark.parametrize("name", ["é", "训练🚀", "ÃÂ©§¶±¤"])
def test_every_unicode_encoding_gives_the_same_job(tmp_path, encoding, text, name):
    (tmp_path / "job").write_bytes(text.format(name).encode(encoding))
    assert load_document(tmp_path / "job", JobSpec) == JobSpec(name, 8)


def test_a_legacy_code_page_is_refused_rather_than_guessed(tmp_path):
    (tmp_path / "job").write_bytes("gpus: 8\nname: é\n".encode("cp1252"))
    with pytest.raises(InputError, match="job: line 2: is not UTF-8"):
        read_text(tmp_path / "job")


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_an_unreadable_file_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load_document(tmp_path / name, JobSpec)
    assert caught.value.source == str(tmp_path / name)


@pytest.mark.parametrize("word", ["007", "no", "true", "1e3", "1.10", "12:30", "2024-01-01", "null", "0x1F"])
def test_text_stays_as_written_wherever_text_is_wanted(word):
    spec = parse_document(f"name: {word}\ngpus: 1\ncommand:\n- {word}\nenv:\n  {word}: {word}", JobSpec)
    assert (spec.name, spec.command, spec.env) == (word, (word,), {word: word})


@pytest.mark.parametrize(
    ("written", "number"),
    [("010", 10), ("70e9", 70 * 10**9), ("7e10", 70 * 10**9), ("70_000_000_000", 70 * 10**9), ("0x10", 16),
     ("1.5e3", 1500), ("999999999999999999", 10**18 - 1)],
)  # fmt: skip
def test_whole_numbers_are_decimal_and_exact(written, number):
    parameters = job(f"model: {{parameters: {written}}}").model.parameters
    assert (parameters, type(parameters)) == (number, int)


def test_json_may_write_a_whole_number_with_an_exponent():
    spec = parse_json(b'{"name": "j", "gpus": 8.0, "model": {"parameters": 7e10}, "env": null}', JobSpec)
    assert spec == job("model: {parameters: 70000000000}")


def test_a_key_with_no_value_is_unset_or_empty():
    assert job("tenant:\nimage: null\nenv:\nper_worker:\n") == job("")


def test_yes_and_no_are_booleans_where_one_is_wanted():
    assert [job(f"preemptible: {word}").preemptible for word in ("no", "Yes", "false")] == [
        False,
        True,
        False,
    ]


def test_a_template_gets_the_types_of_yaml_1_2():
    spec = job("template: {1: [no, true, 010, 0o10, 1.0, 1e3, ~, '7', 2024-01-01, 1_000, !!str 5]}")
    assert (
        json.dumps(spec.template)
        == '{"1": ["no", true, 10, 8, 1.0, 1000.0, null, "7", "2024-01-01", "1_000", "5"]}'
    )


def test_own_keys_beat_merged_ones_and_the_first_merge_wins():
    spec = job(
        "env: &a {A: 1, B: 1, T: {secret: s, key: k}}\n"
        "per_cluster: {x: {env: &b {A: 2, C: 2}}, y: {env: {B: 3, <<: [*a, *b]}}}"
    )
    assert spec.per_cluster["y"].env == {"A": "1", "B": "3", "C": "2", "T": SecretRef("s", "k")}


def test_document_markers_and_flow_style_are_read():
    assert parse_document("---\n{name: j, gpus: 8,}\n---\n", JobSpec) == job("")


BOMB = "template:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
CHAIN = "template:\n  a0: &a0 x\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(80))
YAML_FAULTS = [
    ("priorty: 1", "line 3, priorty: unknown key 'priorty'; the nearest is 'priority'"),
    ("model:\n  layers: 2", "line 3, model: the key 'parameters' is missing"),
    ("groups_within: {pipe: rack}", "unknown key 'pipe'; the nearest is 'pipeline'"),
    ("gpus: 4", "line 3, gpus: the key is repeated from line 2"),
    ("env:\n  1: a\n  '1': b", "line 5, env.1: the key is repeated from line 4"),
    ("retries: -1", "retries: must be at least 0, not '-1'"),
    ("retries: 1.5", "must be a whole number, not '1.5'"),
    ("retries: '1'", "remove the quotes"),
    ("retries: 1e999999999", "must be at most 1,000,000,000,000"),
    ("retries: " + "9" * 5000, "must be at most"),
    ("retries: 0x" + "f" * 5000, "must be at most"),
    ("time_limit_s: 0", "must be more than 0"),
    ("time_limit_s: 12:30", "must be a number, not '12:30'"),
    ("time_limit_s: .nan", "must be a number"),
    ("class: urgent", "must be 'batch', 'critical' or 'inference', not 'urgent'"),
    ("command: run me", "command: must be a list, not 'run me'"),
    ("command: []", "command: must not be empty"),
    ("command:\n- a\n- [b]", "line 5, command[1]: must be text, not a list"),
    ('command: ["\\0"]', "must not hold a NUL"),
    ("env: {A=B: c}", "must be a variable's name"),
    ("image: ''", "image: must not be empty"),
    ("image: " + "x" * 254, "at most 253 characters"),
    ('image: "\\ud800"', "line 3"),
    ("image: \x1b", "line 3: YAML does not allow"),
    ("image: !include x", "the tag '!include' is not supported"),
    ("template: {a: .inf}", "template.a: a number must be finite"),
    ("template: {a: 99999999999999999999}", "template.a: a number must be finite and fit 64 bits"),
    ("template: &t {a: *t}", "unknown anchor 't'"),
    ("template: {<<: 1}", "only a mapping"),
    ("template: {[a]: 1}", "a key must be text"),
    ("template: " + "[" * 100 + "]" * 100, "nested more than 64"),
    ("template: " + "[" * 100_000, "nest"),  # some versions of libyaml refuse it first
    (CHAIN, "nested more than 64"),
    (BOMB, "aliases expand"),
    ("env:\n\tA: b", "indent with spaces"),
    ("clusters: [a[0-1]]", "line 3 has a host list inside brackets"),
    ("tenant:\xa0t\nretries: 1", "line 3 has a non-breaking space"),
    ("```", "Markdown fence"),
    ("// a note\nretries: 1", "comments start with '#'"),
    ("---\nname: k", "line 3: a second document"),
]


@pytest.mark.parametrize(("rest", "message"), YAML_FAULTS, ids=[message for _, message in YAML_FAULTS])
def test_bad_yaml_is_refused_with_place_and_cause(rest, message):
    assert message in refusal(parse_document, JOB + rest)


JSON_FAULTS = [
    ('"gpus": 4', "gpus: the key is repeated"),
    ('"template": {"a": [{"b": 1, "b": 2}]}', "template.a[0].b: the key is repeated"),
    ('"env": {"A": 1}', "env.A: must be text or a mapping of keys to values, not 1; put it in quotes"),
    ('"retries": true', "must be a whole number, not true"),
    ('"time_limit_s": NaN', "must be a number, not NaN"),
    ('"time_limit_s": 1e999', "must be at most"),
    ('"template": {"a": Infinity}', "must be finite"),
    ('"template": {"a": 99999999999999999999}', "fit 64 bits"),
    ('"retries": ' + "9" * 5000, "thousands of digits"),
    ('"image": "\\ud800"', "half of a surrogate pair"),
    ('"template": {"\\udc00": 1}', "half of a surrogate pair"),
    ('"template": {"a": ' + "[" * 100 + "]" * 100 + "}", "nested more than 64"),
    ('"template": ' + "[" * 100_000, "nested more than 64"),
    ("", "line 1, column 26: not valid JSON"),
]


@pytest.mark.parametrize(("rest", "message"), JSON_FAULTS, ids=[message for _, message in JSON_FAULTS])
def test_a_bad_request_body_is_refused_with_place_and_cause(rest, message):
    assert message in refusal(parse_json, f'{{"name": "j", "gpus": 8, {rest}}}'.encode())


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("# x", "is empty"), ("[]", "not a list")])
def test_a_document_must_be_a_mapping(text, message):
    assert message in refusal(parse_document, text)


KEYS = st.sampled_from([field.encode_name for field in msgspec.structs.fields(JobSpec)])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(KEYS, VALUES)
def test_the_json_and_yaml_readers_agree_on_any_job_that_is_accepted(key, value):
    text = json.dumps({"name": "j", "gpus": 8} | {key: value}, ensure_ascii=False)
    try:
        spec = parse_document(text, JobSpec)
    except InputError as error:
        place = error.place
    else:
        assert msgspec.json.decode(msgspec.json.encode(spec), type=JobSpec) == spec
        if text.isprintable():
            assert parse_document(f"# not JSON\n{text}", JobSpec) == spec
        return
    assert place.startswith(key)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (b'{"data": 5}', "data: must be base64 text"),
        (b'{"data": "!"}', "base64"),
        (b'{"data": "aGk=", "offset": -1}', "offset: must be at least 0"),
    ],
)
def test_a_document_that_holds_bytes_has_its_errors_explained(text, says):
    with pytest.raises(InputError, match=says):
        parse_json(text, SessionInput)
