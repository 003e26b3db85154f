import asyncio
import json
import re
from pathlib import Path

import pytest
import uvloop
from standardwebhooks import Webhook

from outbox import InvalidInput
from outbox.endpoints import checks
from outbox.endpoints.transforms.renderers import Renderers, TransformFailed
from outbox.endpoints.transforms.template import render
from outbox.model.event import Event
from tests.support.dispatching import SECRET

ORDER = b'{"id": 12345678901234567890123, "total": 1.10, "big": 1e400, "who": "Zo\\u00eb \\"Z\\""}'
SLOW = "{% assign s = 'x' %}" + "{% assign s = s | append: s %}" * 22
SLOW += "{% for i in (1..90000) %}{% assign t = s | upcase %}{% endfor %}"


def test_the_signature_covers_the_new_body_and_a_failure_can_be_mended_and_replayed(
    admin, add_endpoint, drain, receiver
):
    add_endpoint("plain")
    add_endpoint("shaped", transform='{"share": {{ 10 | divided_by: payload.n }}}')
    for number in (0, 5):
        admin.events.publish("k", {"n": number}, event_id=f"e{number}")
    drain()
    (failed,) = admin.deliveries.list(status="FAILED")
    assert (failed.endpoint, failed.event_id) == ("shaped", "e0")
    assert re.match(r"the transform failed: .*divide.*line 1", failed.last_error)
    admin.endpoints.update("shaped", transform="n={{ payload.n }} {{ event.routingKey }}")
    admin.deliveries.replay(failed.id)
    drain()
    shaped = [request for request in receiver.requests if request.path == "/shaped"]
    assert [(one.body, one.headers["content-type"]) for one in shaped] == [
        (b'{"share": 2}', "application/json"),
        (b"n=0 k", "text/plain; charset=utf-8"),
    ]
    for request in shaped:
        Webhook(SECRET).verify(request.body, dict(request.headers), json_parse=False)
    assert len(receiver.requests) == 4


@pytest.mark.parametrize(
    ("source", "body", "result"),
    [
        ("{{ payload.id }} {{ payload.total }}", ORDER, "12345678901234567890123 1.10"),
        (
            "{{ payload | json }}",
            ORDER,
            ORDER.decode().replace(": ", ":").replace(", ", ",").replace("\\u00eb", "ë"),
        ),
        ("{{ payload.total | times: 2 }} {{ payload.no | json }}", ORDER, "2.2 null"),
        ("{{ payload | json }}", b'"\\ud800"', '"\\ud800"'),
        ("{{ payload | upcase }}", b"a,b", "A,B"),
        ("{{ payload.__class__ }}{{ event.keys }}", ORDER, ""),
    ],
)
def test_what_a_template_sees(source, body, result):
    assert render(source, body, {})[0].decode() == result


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("ok\n{% if %}", "line 2"),
        ("{{ payload | jsonify }}", "no filter 'jsonify'"),
        ("{% include 'other' %}", "include"),
        ("{% if true %}" * 200, "not valid Liquid"),
        ("x" * 20_000, "16,384"),
        ("\ud800", "invalid Unicode"),
    ],
    ids=range(6),
)
def test_a_bad_template_is_refused_when_it_is_saved(source, said):
    with pytest.raises(InvalidInput, match=said):
        checks.transform(source)


def test_slow_and_huge_templates_fail_at_their_limits_while_another_tenant_goes_on():
    hungry = "{{ 'xxxxxxxx'" + " | replace: 'x', 'xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx'" * 7 + " }}"
    sources = {
        "memory|processor time": hungry,
        "loop iteration limit": "{% for i in (1..999) %}" * 2 + "x" + "{% endfor %}" * 2,
        "output is over 262,148 bytes": "{% for i in (1..99999) %}0123456789{% endfor %}",
        "over 1s of processor time": SLOW,
    }
    event, ended = Event(event_id="e", routing_key="k", body=b"{}"), []

    async def scenario():
        async def apply(tenant, source):
            try:
                return (await renderers.apply(tenant, source, event)).body
            finally:
                ended.append(source)

        renderers = Renderers()
        # Each tenant needs a child. Starting one takes nearly as long as the slow template does.
        await asyncio.gather(apply("a", "warm"), apply("b", "warm"))
        bad = [asyncio.create_task(apply("a", source)) for source in sources.values()]
        await asyncio.wait(bad[:-1])
        assert await asyncio.gather(*(apply("b", "fine") for _ in range(200))) == [b"fine"] * 200
        await asyncio.wait(bad)
        assert ended[-1] == SLOW
        assert await apply("a", "again") == b"again"
        await renderers.close()
        return [task.exception() for task in bad]

    for said, error in zip(sources, uvloop.run(scenario()), strict=True):
        assert isinstance(error, TransformFailed)
        assert re.search(said, str(error))


def test_the_manuals_examples_as_previews_of_a_stored_event(admin, add_endpoint, drain, receiver):
    manual = (Path(__file__).parents[2] / "docs/reference/endpoints.md").read_text()
    slack, cloud_event = re.findall(r"```liquid\n(.*?)```", manual, re.DOTALL)
    order = {"id": 42, "total": 9.5, "customer": {"name": 'Zoë "Z"'}}
    admin.events.publish("order.paid", order, event_id="e1")
    drain()
    add_endpoint(transform=slack, filter={"total": {"$gt": 100}})
    message = admin.endpoints.preview("hook", event_id="e1")
    assert json.loads(message.body) == {"text": 'Zoë "Z" paid 9.5 for order 42'}
    assert (message.matches, message.content_type) == (False, "application/json")
    envelope = admin.endpoints.preview(transform=cloud_event, event_id="e1")
    assert envelope.content_type == "application/cloudevents+json"
    expected = {"specversion": "1.0", "id": "e1", "type": "order.paid", "data": order}
    assert expected.items() <= json.loads(envelope.body).items()
    assert receiver.requests == []


@pytest.mark.parametrize(
    ("source", "count", "result"),
    [
        ("{{ payload | json }}", 500_000, None),
        ("{{ payload.size }}", 5 * 2**20 - 1, b"5242879"),
        ("{% for n in payload %}{% endfor %}done", 150_000, b"done"),
    ],
    ids=["json of 1 MB", "10 MiB", "a long loop"],
)
def test_the_limits_follow_the_size_of_the_payload(source, count, result):
    body = b"[" + b"1," * (count - 1) + b"1]"

    async def scenario():
        renderers = Renderers()
        try:
            return await renderers.apply(
                "a", source, Event(event_id="e", routing_key="k", body=body)
            )
        finally:
            await renderers.close()

    assert uvloop.run(scenario()).body == (result or body)
