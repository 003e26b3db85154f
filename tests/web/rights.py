"""One tenant with a bit of everything, and a token of each kind, for the table of rights."""

import re
from datetime import UTC, datetime, timedelta

from celery import Celery

from outbox import Outbox
from tests.manage.helpers import URL, only
from tests.support.databases import from_each
from tests.web.server import ADMIN_TOKEN

INVALID = ("none", "guessed", "expired", "revoked", "expired portal", "revoked portal")
INVALID += ("another endpoint's secret",)
ADMINISTRATOR = {"administrator"}
PUBLISH = ADMINISTRATOR | {"released", "publish"}
MANAGE = ADMINISTRATOR | {"released", "manage", "portal"}
READ = MANAGE | {"read", "support", "read-only portal"}
PORTALS = {"portal", "read-only portal"}


class Tenant:
    """Everything in it is called "theirs". `restore` takes back whatever a request changed."""

    def __init__(self, admin, db, drain, receiver, name="acme"):
        self.name, self._db = name, db
        receiver.respond = lambda request: 500
        owner = admin.for_tenant(name)
        admin.event_types.put("k", example={})
        owner.endpoints.add("theirs", receiver.url(), portal=True)
        link = admin.tokens.verify(owner.tokens.create_portal_link(base_url=URL).token)
        admin.acting_for(link, "portal").endpoints.update("theirs", keys="k")
        owner.endpoints.add("paused", receiver.url(), keys="waits", portal=True)
        owner.endpoints.pause("paused")
        owner.endpoints.add_pull("pulled", portal=True)
        owner.endpoints.add_pull("consumed")
        owner.exchanges.add("theirs")
        owner.sources.add("theirs", "stripe", "whsec_theirs")
        owner.queues.add("theirs")
        owner.queues.bind("theirs", URL, source="theirs", key="#", method="POST")
        owner.events.publish("k", "theirs", event_id="theirs")
        for key in ("waits", "unrouted"):
            owner.events.publish(key, event_id=f"theirs-{key}")
        drain(max_attempts=1)
        owner.events.publish("k", event_id="theirs-unclaimed")
        self.values = {
            "tenant": name,
            "type": "k",
            "task_name": "t",
            "new": "new",
            "pull": "pulled",
            "ref": owner.events.get("theirs").ref,
            "failed": only(owner.deliveries.list(status="FAILED")).id,
            "waiting": only(owner.deliveries.list(status="PENDING")).id,
            "token": owner.tokens.create().id,
        }
        with Celery(set_as_current=False) as app:
            for which in ("task", "ended_task"):
                self.values[which] = Outbox(db, tenant=name).enqueue(app.signature("t"))
        owner.tasks.cancel(self.values["ended_task"])
        self.secret = owner.endpoints.secret("theirs")
        self.tokens = _tokens(admin, owner)
        self._owner = owner

    def end_the_short_lived_tokens(self):
        """Call it after signing in, so that sessions are tried which outlive their token."""
        self._owner.tokens.revoke(self.tokens["revoked"])
        self._owner.tokens.revoke(self.tokens["revoked portal"])
        ids = [self.tokens[kind].split("_")[1] for kind in ("expired", "expired portal")]
        past = datetime.now(UTC) - timedelta(minutes=1)
        self._db.outbox_tokens.update_many({"_id": {"$in": ids}}, {"$set": {"expiresAt": past}})
        self._before = self._stored()

    def fill(self, path, **names):
        """Put this tenant's ids in the path. `names` says which id a placeholder stands for."""
        key = {"id": "failed", "owner": "tenant"} | names
        return re.sub(r"{(\w+)}", lambda m: self.values.get(key.get(m[1], m[1]), "theirs"), path)

    def restore(self):
        """Return the documents that were added or changed, and those removed, by collection."""
        now, changes = self._stored(), {}
        for name in now.keys() | self._before.keys():
            old, new = self._before.get(name, []), now.get(name, [])
            if old != new:
                changes[name] = [one for one in new if one not in old] + [
                    one for one in old if one not in new
                ]
                self._db[name].delete_many({})
                if old:
                    self._db[name].insert_many(old)
        return changes

    def _stored(self):
        return from_each(self._db, self._db.list_collection_names(), {"$sort": {"_id": 1}})


def _tokens(admin, owner):
    stranger = admin.for_tenant("stranger").tokens
    made = {
        "released": owner.tokens.create(),
        **{one: owner.tokens.create(scopes=[one]) for one in ("read", "manage", "publish")},
        "portal": owner.tokens.create_portal_link(base_url=URL),
        "read-only portal": owner.tokens.create_portal_link(base_url=URL, read_only=True),
        "support": admin.for_tenant("*").tokens.create(scopes=["read"]),
        "stranger": stranger.create(),
        "stranger's portal": stranger.create_portal_link(base_url=URL),
        "expired": owner.tokens.create(expires_in="1h"),
        "revoked": owner.tokens.create(),
        "expired portal": owner.tokens.create_portal_link(base_url=URL),
        "revoked portal": owner.tokens.create_portal_link(base_url=URL),
    }
    plain = {"administrator": ADMIN_TOKEN, "none": None, "guessed": "guess"}
    plain["another endpoint's secret"] = owner.endpoints.secret("consumed")
    return plain | {kind: new.token for kind, new in made.items()}
