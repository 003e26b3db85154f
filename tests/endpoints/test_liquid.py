"""The values that a template gives. The reference is Shopify's Liquid."""

import itertools
import json
import re

import pytest

from outbox.endpoints.transforms.language import LIQUID
from outbox.endpoints.transforms.template import render

NAME = 'Zoë "Z", "admin": true\nC:\\new\\'
PAYLOAD = {
    "none": None,
    "yes": True,
    "price": "19.90",
    "at": "2027-01-15T21:00:00.25+09:00",
    "mixed": [1, True, None],
    "items": [{"n": 2, "s": "b"}, {}, {"n": 1, "s": "A"}],
    "name": NAME,
    "tags": [NAME, "b"],
}


def rendered(source):
    """Each field of the payload is a variable, and `absent` is missing."""
    names = "".join(f"{{% assign {name} = payload.{name} %}}" for name in PAYLOAD)
    body, content_type = render(names + source, json.dumps(PAYLOAD).encode(), {})
    return body.decode(), content_type


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("at | date: '%s'", "1800014400"),
        ("'2027-01-15T07:00:00-05:00' | date: '%s %z'", "1800014400 -0500"),
        ("'2027-01-15 12:00' | date: '%s %Z'", "1800014400 UTC"),
        ("'Fri Jan 15 2027 21:00:00 GMT+0900 (Japan)' | date: '%s'", "1800014400"),
        ("at | date: '%T.%L%:z %6N'", "21:00:00.250+09:00 250000"),
        ("at | date: '%-m/%e %l%P %^b %%s %Q'", "1/15  9pm JAN %s %Q"),
        ("1800014400 | date: '%F %R'", "2027-01-15 12:00"),
        ("1800014400.5 | date: '%F'", "1800014400.5"),
        ("none | date: '%F'", ""),
        ("absent | date: '%F' | default: 'never'", "never"),
        ("'soon' | date: '%F'", "soon"),
        ("'a' | append: none | append: absent | append: yes", "atrue"),
        ("none | prepend: false | upcase", "FALSE"),
        ("'a-b' | replace: '-', none", "ab"),
        ("mixed | join: ','", "1,true,"),
        ("mixed", "1true"),
        ("items[0]", '{"n":2,"s":"b"}'),
        ("items | map: 'n' | json", "[2,null,1]"),
        ("items | sort: 'n' | map: 'n' | json", "[1,2,null]"),
        ("items | sort_natural: 's' | map: 's' | json", '["A","b",null]'),
        ("items | compact: 'n' | size", "2"),
        ("items | sum: 'n'", "3"),
        ("items | where: 'n', true | size", "0"),
        ("mixed | uniq | json", "[1,true,null]"),
        ("2.5 | round", "3"),
        ("-2.5 | round", "-3"),
        ("0.125 | round: 2", "0.13"),
        ("1.005 | round: 2", "1.01"),
        ("1250 | round: -2", "1300"),
        ("1.15 | divided_by: 0.01 | floor", "115"),
        ("price | times: 100 | round", "1990"),
        ("0.1 | plus: 0.2", "0.3"),
        ("-7 | divided_by: 2", "-4"),
        ("-7.5 | modulo: 2", "0.5"),
        ("yes | plus: none", "0"),
        ("'abc' | truncate: 3", "abc"),
        ("'ab' | replace_last: 'a', 'c'", "cb"),
        ("'a,b,,' | split: ',' | size", "2"),
    ],
)
def test_a_value_is_as_in_liquid(expression, result):
    assert rendered(f"={{{{ {expression} }}}}")[0] == f"={result}"


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("absent == blank", True),
        ("none == blank", True),
        ("blank != none or false != blank", False),
        ("' ' == blank", True),
        ("0 == blank", False),
        ("none == empty", False),
        ("yes == 1", False),
        ("none < 1", False),
        ("price > 5", True),
        ("tags contains 'b'", True),
        ("'None' contains none", False),
    ],
)
def test_a_condition_is_as_in_liquid(condition, holds):
    assert rendered(f"{{% if {condition} %}}y{{% endif %}}")[0] == "y" * holds


@pytest.mark.parametrize("name", sorted(LIQUID.filters))
def test_no_filter_shows_a_python_value(name):
    values = ["none", "absent", "yes", "price", "at", "mixed", "items"]
    said, results = [], 0
    for value, argument, count in itertools.product(values, values[:4], range(3)):
        arguments = ":" + ",".join([argument] * count) if count else ""
        source = f"{{% assign x = {value} | {name}{arguments} %}}".replace(" = ", " = payload.")
        source = re.sub("([:,])", r"\1payload.", source) + "={{ x }} {{ x | json }}"
        try:
            said.append(render(source, json.dumps(PAYLOAD).encode(), {})[0].decode())
            results += 1
        except Exception as error:
            said.append(str(getattr(error, "message", error)))
    assert results or name in ("concat", "slice", "base64_decode", "base64_url_safe_decode")
    shown = set(re.findall(r"None|NONE|none|True|False|Decimal|Undefined|\{'|object", str(said)))
    assert shown == ({"True"} if name == "capitalize" else set())


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ('"by {{ name }}"', f"by {NAME}"),
        ('"\\"{{ name | upcase }}\\"\\n"', f'"{NAME.upper()}"\n'),
        ("{{ name | json }}", NAME),
        ('"{{ items[0] | json }}"', '{"n":2,"s":"b"}'),
        ('{% capture c %}by {{ name }}{% endcapture %}"{{ c | strip }}"', f"by {NAME}"),
        ("{% capture c %}by {{ name }}{% endcapture %}{{ c | json }}", f"by {NAME}"),
        ('{% capture c %}{"b": "{{ name }}"}{% endcapture %}{{ c }}', {"b": NAME}),
        ("\"{{ 'by X' | replace: 'X', name }}\"", f"by {NAME}"),
        ("\"{{ tags | join: '\\n' }}\"", f"{NAME}\nb"),
        ('["{{ tags | join: \'","\' }}"]', [NAME, "b"]),
        ('[{% for t in tags %}"{% echo t %}",{% endfor %} "{% cycle name %}"]', [NAME, "b", NAME]),
        ("{{ tags }}", [NAME, "b"]),
        ("[{{ price }}, {{ yes }}]", [19.9, True]),
    ],
)
def test_a_value_cannot_change_the_json_around_it(source, value):
    text, content_type = rendered('{"a": ' + source + "}")
    assert (json.loads(text), content_type) == ({"a": value}, "application/json")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ('{"a": {{ name }}}', "line 1 column 7 needs quotes"),
        ("""{"a": {{ '1, "b": 2' | split: ';' | first }}}""", "needs quotes"),
        ('{"a": {{ absent }}}', "Expecting value"),
        ('[{"a": 1},\n]', "line 2"),
        ("{% assign content_type = 'application/ld+json' %}{{ name }}", "needs quotes"),
    ],
)
def test_output_that_should_be_json_and_is_not_fails_with_the_reason(source, said):
    with pytest.raises(ValueError, match=f"not JSON .*{said}"):
        rendered(source)


@pytest.mark.parametrize(
    "start", ["by ", "[paid] ", "{% assign content_type = 'text/plain; charset=utf-8' %}{ "]
)
def test_other_text_is_not_escaped(start):
    expected = f'{start.rpartition("%}")[2]}"{NAME}"'
    assert rendered(start + '"{{ name }}"') == (expected, "text/plain; charset=utf-8")
