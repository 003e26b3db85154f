import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outbox.web.dashboard.payloads import MAX_BINARY, MAX_TEXT, show

TEXT = st.text('a"\\:,{}[] <&é😀\n', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


def text_of(shown):
    html = str(shown.html).replace("</span>", "")
    for kind in ("key", "string", "literal"):
        html = html.replace(f'<span class="{kind}">', "")
    assert "<" not in html
    return type(shown.html)(html).unescape()


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(VALUES, st.sampled_from([(",", ":"), (" ,\r\n", "\t: ")]))
def test_json_is_indented_as_the_standard_library_does(value, separators):
    sent = json.dumps(value, separators=separators, ensure_ascii=False)
    assert text_of(show(sent)) == json.dumps(value, indent=2, ensure_ascii=False)


def test_numbers_keep_their_spelling_and_escapes_are_decoded():
    sent = f'{{"z":1.10,"z":1e3,"big":{"9" * 5000},"zero":-0,"text":"\\u00e9\\/"}}'
    assert "".join(text_of(show(sent)).split()) == sent.replace("\\u00e9\\/", "é/")
    assert text_of(show(sent, raw=True)) == sent


@pytest.mark.parametrize("sent", ['{"cut": ', "<b>&amp;", "[" * 20_000], ids=["cut", "tag", "deep"])
def test_what_is_not_json_is_shown_as_it_is(sent):
    assert (show(sent).kind, text_of(show(sent))) == ("text", sent)


def test_characters_without_a_shape_are_spelled_out():
    assert text_of(show("a\u202eb\x1b\tGröße")) == "a\\u202eb\\x1b\tGröße"
    assert text_of(show(r'"\u202e\ud800\u003c\u0022\ud83d\ude00"')) == r'"\u202e\ud800<\"😀"'


def test_the_limits_are_kept_and_stated():
    assert show("x" * MAX_TEXT).limit is None
    long = show("x" * MAX_TEXT + "y")
    assert (text_of(long), long.limit) == ("x" * MAX_TEXT, "50,000 characters")
    binary = show(b"\0\xff<" + b"x" * MAX_BINARY)
    rows = text_of(binary).splitlines()
    assert (len(rows), binary.limit) == (64, "1,024 bytes")
    assert rows[0] == f"0000  00 ff 3c{' 78' * 13}  ..<{'x' * 13}"
