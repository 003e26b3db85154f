"""The app under a path prefix, and the page that describes its API."""

from bs4 import BeautifulSoup
from starlette.applications import Starlette
from starlette.routing import Mount

from outbox.web import create_app
from tests.web.server import ADMIN_TOKEN, Server, ok, problem


def check_under(api, path, public):
    """`path` is where the server is asked, and `public` where browsers see it."""
    link = ok(api.post(f"{path}/api/v1/portal-links?tenant=acme"), 201)
    assert link["url"] == f"{public}/portal?token={link['token']}"
    prefix = "/" + public.split("/", 3)[3]
    assert ok(api.get(f"{path}/api/v1/openapi.json"))["servers"] == [{"url": prefix}]
    ok(api.post(f"{path}/api/v1/events", json={"routingKey": "k"}), 202)
    assert problem(api.put(f"{path}/api/v1/bindings"), 405) == "this path takes GET, POST, DELETE"
    sign_in = api.get(f"{path}/ui/events", allow_redirects=False).headers["location"]
    assert sign_in.startswith(f"{prefix}/ui/sign-in")


def test_a_proxy_may_strip_the_prefix_or_keep_it(serve):
    api = serve(public_url="https://app.example/my/hooks/")
    for path in ("", "/my/hooks"):
        check_under(api, path, "https://app.example/my/hooks")
    problem(api.get("/my/hooksy/api/v1/events"), 404)


def test_it_can_be_mounted_in_another_app(settings):
    inner = create_app(**settings.given, api_token=ADMIN_TOKEN)
    server = Server(Starlette(routes=[Mount("/outbox", inner)]))
    try:
        api = server.client(ADMIN_TOKEN)
        check_under(api, "/outbox", f"{api.url}/outbox")
    finally:
        server.stop()
        inner.state.store.close()


def test_the_reference_page_shows_every_route_and_loads_nothing(api):
    anyone = api.using(None)
    answer, paths = anyone.get("docs"), ok(anyone.get("openapi.json"))["paths"]
    page = BeautifulSoup(answer.text, "html.parser")
    ids = {element["id"] for element in page.select("[id]")}
    assert ids >= {one["operationId"] for methods in paths.values() for one in methods.values()}
    assert {link["href"] for link in page.select("a")} <= {f"#{id_}" for id_ in ids} | {
        "openapi.json"
    }
    assert "expiresIn" in page.select_one("#LinkOptions").text
    assert "<" not in page.body.text
    assert not page.select("script, link, [src]")
    for response in (answer, api.get("events")):
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
