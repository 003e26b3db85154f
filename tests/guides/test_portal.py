import requests
from bs4 import BeautifulSoup

from outbox.local.ports import free_port, is_listening
from tests.dashboard.visitor import Visitor
from tests.web.server import ADMIN_TOKEN


def test_a_reader_embeds_the_portal_and_a_customer_gets_an_event(guide, stack, receiver, drain):
    server, app = free_port(), free_port()
    # The test has its own servers and drains by itself, so it needs only `serve` of `outbox dev`.
    stack.env["OUTBOX_API_TOKEN"] = ADMIN_TOKEN
    replace = {"outbox dev": "outbox serve"}
    reader = guide("portal", replace=replace | {"8000": server, "5001": app})
    reader.start("outbox dev", until="serving on")
    reader.run("python catalogue.py")
    reader.start("uvicorn").wait_until(lambda: is_listening(app), "listen")

    with requests.Session() as http:
        http.trust_env = False
        settings_page = http.get(f"http://127.0.0.1:{app}/", timeout=60).text
    link = BeautifulSoup(settings_page, "html.parser").iframe["src"]
    customer = Visitor(f"http://127.0.0.1:{server}")
    home = customer.open(link.removeprefix(customer.url))
    assert "Paperwork" in home.text
    assert home.response.headers["content-security-policy"].endswith(f"http://127.0.0.1:{app}")
    form = home.follow("Add an endpoint")
    assert form.texts(".choice code") == ["invoice.overdue", "invoice.paid"]
    form.press("Add the endpoint", url=receiver.url(), keys="invoice.paid")

    reader.run("outbox publish")
    drain()
    assert [request.json() for request in receiver.requests] == [{"invoice": "in_2", "cents": 1200}]
    assert home.follow("Deliveries").texts("td .badge") == ["Delivered"]
    reader.finish()
