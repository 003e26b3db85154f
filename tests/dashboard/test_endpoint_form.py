"""The form that adds and changes a webhook."""

from tests.support.dispatching import SECRET

ADD = "Add the endpoint"


def test_each_mistake_is_beside_its_field_and_nothing_typed_is_lost(operator, admin, receiver):
    typed = {"name": "a b", "url": receiver.url(), "keys": "order*", "secret": SECRET}
    typed |= {"headers": "no colon", "rate_limit": "0", "filter": "{", "oauth2.scope": "x"}
    page = operator.open("/ui/endpoints/new").press(ADD, 400, **typed)
    wrong = [field["name"] for field in page.html.select("[aria-invalid=true]")]
    assert wrong == ["name", "keys", "rate_limit", "headers", "filter", "oauth2.token_url"]
    assert len(page.texts(".field .error")) == len(wrong)
    assert not page.html.select("details:not([open]) [aria-invalid]")
    assert typed.items() <= page.form(ADD)[1].items()
    mended = dict.fromkeys(typed, "") | {"name": "a", "url": receiver.url(), "keys": "a.b, c.d e"}
    page.press(ADD, **mended)
    assert [binding.key for binding in admin.bindings.list()] == ["a.b", "c.d", "e"]


def test_a_form_that_is_out_of_date_undoes_nothing(operator, admin, add_endpoint):
    add_endpoint("a", keys=["one"])
    stale = operator.open("/ui/endpoints/default/a/edit")
    admin.bindings.add("events", "two", endpoint="a")
    assert "has changed" in stale.press("Save", 409, keys="three").text
    stale.press("Save", rate_limit="5")
    assert "has changed" in stale.press("Save", 409, description="late").text
    assert (admin.endpoints.get("a").rate_limit, admin.endpoints.get("a").description) == (5, None)
    assert [binding.key for binding in admin.bindings.list()] == ["one", "two"]
    operator.open("/ui/endpoints/default/a/edit").press("Save", keys="two\r\nthree")
    assert [binding.key for binding in admin.bindings.list()] == ["three", "two"]


def test_masked_parts_keep_their_values_when_others_change(operator, admin, receiver, drain):
    url, headers = receiver.url("/old/x9Yz8Wv7Ut6?key=hush&v=2"), {"Authorization": "Bearer hush"}
    admin.endpoints.add("a", url, keys="#", headers=headers)
    form = operator.open("/ui/endpoints/default/a/edit")
    assert form.form("Save")[1]["url"] == receiver.url("/old/***?key=***&v=***")
    form.press(
        "Save", url=receiver.url("/new/***?key=***&v=3"), headers="Authorization: Bearer ***"
    )
    admin.events.publish("k")
    drain()
    (request,) = receiver.requests
    assert request.target == "/new/x9Yz8Wv7Ut6?key=hush&v=3"
    assert request.headers["authorization"] == "Bearer hush"


def test_a_preview_shows_the_result_as_text_and_saves_nothing(operator, admin):
    form = operator.open("/ui/endpoints/new")
    action, fields = form.html.select_one("[formaction]")["formaction"], form.form(ADD)[1]
    fields |= {"transform": "<b>{{ payload.n }}</b>", "sample": '{"n": 1.10}'}
    assert operator.post(action, fields, 200).texts("#preview pre") == ["<b>1.10</b>"]
    missing = operator.post(action, fields | {"sample": "absent"}, 400)
    assert "no event 'absent'" in missing.texts("#sample-error")[0]
    assert admin.endpoints.list().items == ()
