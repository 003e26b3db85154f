"""No worker runs, and the server never looks up or calls an endpoint's URL."""

import json
import sys

import pytest

from outbox import testing
from tests.manage.helpers import only
from tests.web.server import ADMIN_TOKEN, ok

# Real ids among the generated ones, so that the answers with content are checked too.
CONFIG = """
# All other checks are on. A schema cannot say that `until` must follow `since`, or what a URL is.
[checks.positive_data_acceptance]
enabled = false
[checks.negative_data_rejection]
expected-statuses = [400, 404, 409, 413]
[dictionaries.names]
values = ["shop", "orders", "events"]
[dictionaries.ids]
values = {ids}
[dictionaries.urls]
values = ["http://127.0.0.1:9/hook"]
[parameters]
"query.tenant" = "default"
"path.name" = {{ dictionary = "names", probability = 0.7 }}
"path.id" = {{ dictionary = "ids", probability = 0.7 }}
"body.endpoint" = {{ dictionary = "names", probability = 0.7 }}
"path.eventId" = "e"
"path.ref" = "{ref}"
"body.url" = {{ dictionary = "urls", probability = 0.7 }}
# An eventId may hold slashes, so GET does take this path: it names the event "e/payload".
[[operations]]
include-path = "/api/v1/events/{{eventId}}/payload"
checks.allow_header_conformance.enabled = false
checks.unsupported_method.enabled = false
"""


@pytest.mark.long
@pytest.mark.parametrize("phase", ["fuzzing", pytest.param("coverage", marks=pytest.mark.compat)])
def test_generated_requests_find_no_500_and_no_mismatch(
    api, admin, db, settings, receiver, stack, phase
):
    receiver.respond = lambda request: (500, {}, "no")
    admin.endpoints.add("shop", receiver.url(), keys="#")
    admin.exchanges.add("orders")
    admin.events.publish("k", {"n": 1}, event_id="e", ordering_key="one")
    testing.drain(db, **settings.given | {"max_attempts": 1})
    ids = [only(admin.deliveries.list()).id, admin.tokens.create().id]
    config = CONFIG.format(ids=json.dumps(ids), ref=admin.events.get("e").ref)
    (stack.folder / "schemathesis.toml").write_text(config)
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/api/v1/openapi.json"),
        *("--header", f"Authorization: Bearer {ADMIN_TOKEN}", "--seed=1", "--max-examples=10"),
        *(f"--phases={phase}", "--generation-database=none", "--no-color"),
        *("--suppress-health-check=all", "--request-timeout=60"),
    ]
    fuzzer = stack.run(*command)
    assert fuzzer.wait(230) == 0, fuzzer.log
    operations = sum(map(len, ok(api.get("openapi.json"))["paths"].values()))
    assert f"Tested: {operations}" in fuzzer.log
    assert len(receiver.requests) == 1
