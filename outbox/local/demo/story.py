"""The demo's plot. It plays an application: it publishes, and reads outcomes off its events."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from pymongo.client_session import ClientSession
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from outbox.local.demo.receiver import DOOMED, MAX_ATTEMPTS, RETRIED, Receiver
from outbox.local.lifetime import check_running
from outbox.local.nodes import Nodes
from outbox.local.ports import free_port
from outbox.local.process import Process
from outbox.publishing import Outbox
from outbox.settings import Settings
from outbox.store import Store

NODES = ("node-1", "node-2", "node-3")
_KEY = "order.paid"
_PATIENCE = 90
_PAUSE = 0.3  # A pause between steps lets the eye follow.
_COLOURS = {"DONE": "green", "FAILED": "red", "leader": "bold green", "killed": "red"}


class Story:
    def __init__(
        self, console: Console, settings: Settings, store: Store, nodes: Nodes, receiver: Receiver
    ) -> None:
        self._db, self._nodes, self._receiver = store.collections.db, nodes, receiver
        self._outbox = Outbox(self._db, collection_prefix=settings.collection_prefix)
        self._orders, self._events = store.collections.named("orders"), store.collections.events
        self._leases = store.leases
        self._lease_name = settings.lease_name("poll")
        self._live = Live(console=console, auto_refresh=False)
        self._alive: dict[str, list[Process]] = {}
        self._committed: dict[str, str] = {}
        self._stored: dict[str, dict[str, Any]] = {}
        self._leader: str | None = None

    def tell(self) -> list[str]:
        """Play it through, and return what did not go as promised."""
        for name in NODES:
            self._alive[name] = [self._nodes.worker(name), self._nodes.beat(f"{name}-beat")]
        flower = self._nodes.flower(free_port())
        self._nodes.wait_until_ready()
        with self._live:
            self._say(f"Three nodes, each a worker and a beat, contend to lead. Flower: {flower}")
            self._say(f"{self._elected()} is elected. The others stand by, and deliver too.")

            self._say("Five orders are paid: each order and its event commit together.")
            self._pay(range(1, 6))
            self._abort()
            self._say("Another payment's transaction aborts, so its event never existed.")
            self._watch(self._all_finished, "the first five events to finish")
            self._say(f"{RETRIED} was answered with a 500, and retried.")
            self._say(
                f"{DOOMED} was answered with a 500 on all {MAX_ATTEMPTS} attempts, so it FAILED."
            )

            victim = self._elected()
            for process in self._alive.pop(victim):
                process.kill()
            self._say(f"The leader, {victim}, is killed with SIGKILL. Five more orders are paid.")
            self._pay(range(6, 11))
            self._say(f"Its lease runs out, and {self._elected()} takes over.")
            self._watch(self._all_finished, "the last five events to finish")
        if not self._live.console.is_terminal:
            self._live.console.line()
        return self._receiver.problems(self._committed) + self._wrong_outcomes()

    def _pay(self, numbers: range) -> None:
        for number in numbers:
            event_id = f"evt_{number:02}"
            with self._db.client.start_session() as session:
                work = partial(self._record_payment, event_id, number)
                self._committed[event_id] = session.with_transaction(work)
            self._look()
            time.sleep(_PAUSE)

    def _abort(self) -> None:
        with self._db.client.start_session() as session, session.start_transaction():
            self._record_payment("evt_aborted", 0, session)
            session.abort_transaction()

    def _record_payment(self, event_id: str, order: int, session: ClientSession) -> str:
        payload = json.dumps({"order": order, "cents": 1990 + order})
        self._orders.insert_one({"_id": order, "paid": True}, session=session)
        self._outbox.publish(_KEY, payload, session=session, event_id=event_id)
        return payload

    def _elected(self) -> str:
        self._watch(lambda: self._leader in self._alive, "a leader")
        return str(self._leader)

    def _all_finished(self) -> bool:
        return all("finishedAt" in self._stored.get(name, {}) for name in self._committed)

    def _wrong_outcomes(self) -> list[str]:
        wrong = []
        for event_id, event in self._stored.items():
            expected = "FAILED" if event_id == DOOMED else "DONE"
            if event["status"] != expected:
                wrong.append(f"{event_id} ended {event['status']}, not {expected}")
        if "500" not in self._stored[DOOMED].get("lastError", ""):
            wrong.append(f"the lastError of {DOOMED} does not name the receiver's answer")
        return wrong

    def _watch(self, condition: Callable[[], bool], goal: str) -> None:
        deadline = time.monotonic() + _PATIENCE
        self._look()
        while not condition():
            if time.monotonic() > deadline:
                worker = self._alive.get(str(self._leader), next(iter(self._alive.values())))[0]
                raise worker.failure(f"kept the demo waiting {_PATIENCE} s for {goal}")
            time.sleep(0.1)
            self._look()

    def _look(self) -> None:
        check_running([process for node in self._alive.values() for process in node])
        holders = self._leases.snapshot(self._lease_name)
        self._leader = holders[0].node.partition("@")[0] if holders else None
        ours = self._events.find({"routingKey": _KEY})  # The collection also holds notices.
        self._stored = {event["eventId"]: event for event in ours}
        self._live.update(Group(Text(), self._roles(), self._table()), refresh=True)

    def _say(self, line: str) -> None:
        self._live.console.print(line, soft_wrap=True)

    def _roles(self) -> Text:
        roles = []
        for name in NODES:
            role = "leader" if name == self._leader else "standing by"
            role = role if name in self._alive else "killed"
            roles.append(Text.assemble(f"{name}: ", (role, _COLOURS.get(role, "dim"))))
        return Text("    ").join(roles)

    def _table(self) -> Table:
        table = Table("eventId", "status", "receiver said", "lastError")
        for event_id, event in sorted(self._stored.items()):
            status = Text(event["status"], _COLOURS.get(event["status"], "yellow"))
            answers = " ".join(str(each.answer) for each in self._receiver.arrivals[event_id])
            table.add_row(event_id, status, answers, Text(event.get("lastError", "")))
        return table
