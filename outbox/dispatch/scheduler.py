"""Decides what a poller does next. It does no I/O and reads no clock: facts in, commands out.

At most one command of each kind is under way, and it takes along all that gathered during the
last. So a lone event never waits, and a crowd shares its writes.
"""

from collections.abc import Iterable
from math import inf

from outbox.dispatch import commands as to
from outbox.dispatch.commands import Command, Done, Fact, RoutedEvent, Signal, Waiting
from outbox.dispatch.delivery_queue import DeliveryQueue
from outbox.dispatch.event_queue import EventQueue
from outbox.dispatch.room import Room
from outbox.model.delivery import IDENTITY_LENGTH
from outbox.model.hints import Hints
from outbox.settings import Settings
from outbox.store.events.candidates import Candidate
from outbox.store.shards import Partition

BURST_SECONDS = 0.1  # An endpoint saves up this much of its rate.
# A worker takes an event with one delivery straight to DONE. It is marked ROUTED only this late.
_MARK_AFTER_SECONDS = 1.0
_SETTLE_EVERY_SECONDS = 0.1
_SHORTEST_SURVEY_REST_SECONDS = 0.05
_BROKER_WAIT_SECONDS = (0.1, 2.0)


class Scheduler:
    def __init__(self, settings: Settings, partition: Partition, burst: float = BURST_SECONDS):
        self._settings = settings
        self._room = Room(settings, partition, burst)
        self._events = EventQueue(settings.batch_size, partition)
        self._deliveries = DeliveryQueue(settings, partition, self._room)
        self._mark_after = min(_MARK_AFTER_SECONDS, settings.claim_timeout / 10)
        self._under_way: set[type] = set()
        self._filters: list[to.Filter] = []
        self._filters_under_way = 0
        self._has_surveyed = self.is_closing = False
        self._next_tick = self._next_survey = self._survey_rests_until = self._survey_began = 0.0
        self._next_settling = self._settled_at = self._next_send = self._broker_wait = 0.0
        self._unread_hints: list[Hints] = []
        self._hints_since_survey: list[Hints] = []
        self._late_marks: dict[str, tuple[float, RoutedEvent]] = {}
        self._marks: list[RoutedEvent] = []
        self._heads: list[str] = []
        self.wake_at = 0.0  # `step` is due at this time, even if no fact comes.

    @property
    def is_idle(self) -> bool:
        """Whether only a fact or the passing of time can bring more work."""
        is_resting = self._deliveries.has_changed or self._events.wake_at < inf
        is_busy = self._under_way or self._filters_under_way
        return not is_busy and (self.is_closing or not is_resting)

    def step(self, now: float, facts: Iterable[Fact]) -> list[Command]:
        for fact in facts:
            match fact:
                case Done(command, result):
                    self._under_way.discard(type(command))
                    self._done(command, result, now)
                case Hints():
                    self._unread_hints.append(fact)
                case Candidate():
                    self._events.announced(fact)
                case Signal.POLL:
                    self._events.poll()
                case Signal.CLOSE:
                    self.is_closing = True
        # A hint can overtake the result of the `Send` that it is about.
        while self._unread_hints and to.Send not in self._under_way:
            self._read(self._unread_hints.pop(0), now)
        if now >= self._next_tick:
            self._next_tick = now + self._settings.poll_interval
            self._next_survey = self._next_settling = now
            self._events.poll()
        self.wake_at = self._next_tick
        commands = [] if self.is_closing else [*self._survey(now), *self._dispatch(now)]
        commands += self._follow_up(now)
        self._under_way |= {type(one) for one in commands if not isinstance(one, to.Filter)}
        return commands

    def _survey(self, now: float) -> list[Command]:
        if not self._is_due(to.Survey, max(self._next_survey, self._survey_rests_until), now):
            return []
        self._next_survey, self._survey_began, self._hints_since_survey = inf, now, []
        return [to.Survey(self._deliveries.begin_survey(), self._room.held())]

    def _dispatch(self, now: float) -> list[Command]:
        events, deliveries = self._events, self._deliveries
        commands: list[Command] = [*self._filters]
        self._filters_under_way += len(self._filters)
        self._filters = []
        if not self._has_surveyed:
            return commands
        if to.Send not in self._under_way:
            if deliveries.has_changed or now >= deliveries.wake_at:
                may_send, may_fetch = now >= self._next_send, to.Fetch not in self._under_way
                commands += deliveries.plan(now, may_send=may_send, may_fetch=may_fetch)
                if not may_send:
                    deliveries.wake_at = min(deliveries.wake_at, self._next_send)
            self.wake_at = min(self.wake_at, deliveries.wake_at)
        commands += events.plan(now, self._under_way, deliveries.unstored, deliveries.endpoints)
        self.wake_at = min(self.wake_at, events.wake_at)
        return commands

    def _follow_up(self, now: float) -> list[Command]:
        commands: list[Command] = []
        deliveries, late = self._deliveries, self._late_marks
        if self.is_closing:
            deliveries.keep_all()
        if deliveries.to_keep and to.Keep not in self._under_way:
            commands.append(to.Keep(deliveries.to_keep))
            deliveries.to_keep = []
        if self._heads and to.Advance not in self._under_way:
            commands.append(to.Advance(self._heads))
            self._heads = []
        first_mark = next(iter(late.values()))[0] if late else inf
        if self._marks or (late and self.is_closing):
            first_mark = now
        settling = inf if self.is_closing else self._next_settling
        if self._is_due(to.Settle, min(first_mark, settling), now):
            # Marks that are nearly due share the write.
            soon = inf if self.is_closing else now + self._mark_after / 2
            marks = [late.pop(name)[1] for name, (at, _) in list(late.items()) if at <= soon]
            commands.append(to.Settle(self._marks + marks, settling <= now))
            self._marks = []
            if settling <= now:
                self._next_settling, self._settled_at = inf, now
        return commands

    def _is_due(self, kind: type, at: float, now: float) -> bool:
        if kind not in self._under_way and at > now:
            self.wake_at = min(self.wake_at, at)
        return kind not in self._under_way and at <= now

    def _done(self, command: Command, result: to.Result | None, now: float) -> None:
        """What a failed command leaves undone is found by the next tick, or by recovery."""
        deliveries = self._deliveries
        match command, result:
            case to.Survey(), to.Surveyed() as survey:
                self._surveyed(survey, now)
            case to.Find(searches), list(results):
                for search, found in zip(searches, results, strict=True):
                    self._events.found(search, found, now)
            case to.Route() as route, to.Routed() as routed:
                self._filters += self._events.routed(route, routed)
                deliveries.add(routed.unstored, routed.endpoints, now)
                self._note_due(routed.due, now)
            case to.Filter(slow), _:
                self._filters_under_way -= 1
                self._events.filtered(slow.tenant)
            case to.Fetch() as fetch, to.Fetched() | None as fetched:
                deliveries.fetched(fetch, fetched, now)
            case to.Send(sending), to.Sent() | None as sent:
                self._sent(sending, sent or to.Sent("", is_whole=False), now)
                self._stored(sending, now, is_stored=bool(sent), is_sent=True)
            case to.Keep(kept), is_kept:
                self._stored(kept, now, is_stored=bool(is_kept), is_sent=False)
                self._note_due({one.row["lane"] for one in kept if one.row}, now)
            case _, to.Settled(due, more, held):
                self._note_due(due, -inf)
                self._next_settling = now if more else self._next_settling
                for event in () if self.is_closing else held:
                    self._late_marks[event.identity] = (now + self._mark_after, event)

    def _surveyed(self, survey: to.Surveyed, now: float) -> None:
        self._has_surveyed = True
        unheard_of = self._room.recount(survey, self._survey_began)
        self._deliveries.surveyed(survey)
        self._note_due(unheard_of & survey.due.keys(), -inf)  # It goes before those read ahead.
        for hints in self._hints_since_survey:
            self._free_room(hints, now)
        took = now - self._survey_began
        rest = min(max(_SHORTEST_SURVEY_REST_SECONDS, 3 * took), self._settings.poll_interval)
        self._survey_rests_until = now + rest
        self._next_survey = now if survey.more else self._next_survey

    def _sent(self, deliveries: Iterable[Waiting], sent: to.Sent, now: float) -> None:
        for delivery in deliveries:
            self._room.written(delivery.delivery_id, sent.token, now)
        self._deliveries.has_changed = True
        if not sent.is_whole:  # Only MongoDB can tell which of these claims are open.
            self._next_survey = now
        shortest, longest = _BROKER_WAIT_SECONDS
        wait = min(max(shortest, 2 * self._broker_wait), longest) if sent.broker_failed else 0
        self._broker_wait, self._next_send = wait, now + wait

    def _stored(
        self, deliveries: Iterable[Waiting], now: float, *, is_stored: bool, is_sent: bool
    ) -> None:
        for delivery in deliveries:
            self._deliveries.count(delivery, -1)
            if is_stored and (event := delivery.event) and (row := delivery.row):
                event.unstored -= 1
                if is_sent and "sole" in row and not event.filtered_by:
                    self._late_marks[event.identity] = (now + self._mark_after, event)
                elif not event.unstored:
                    self._marks.append(event)

    def _read(self, hints: Hints, now: float) -> None:
        if to.Survey in self._under_way:  # It may have read these claims before they ended.
            self._hints_since_survey.append(hints)
        self._free_room(hints, now)
        self._note_due(hints.due, now)
        self._next_survey = now if hints.returned else self._next_survey
        for hint in hints.ended:
            mark = self._late_marks.pop(hint.delivery_id[:IDENTITY_LENGTH], None)
            if mark and (hint.failed or hint.unsettled):
                self._marks.append(mark[1])

    def _free_room(self, hints: Hints, now: float) -> None:
        for delivery_id in hints.started:
            self._room.started(delivery_id)
        for hint in hints.ended:
            if (claim := self._room.ended(hint)) and hint.failed:
                # A new read finds the retry's time, and whether the endpoint still takes more.
                self._note_due([claim.lane[1]], -inf)
            if claim and hint.unsettled:
                soonest = self._settled_at + _SETTLE_EVERY_SECONDS
                self._next_settling = min(self._next_settling, soonest)
                self._heads += [hint.delivery_id] if claim.is_ordered and not hint.next_id else []
        self._deliveries.has_changed = True

    def _note_due(self, lanes: Iterable[str], due: float) -> None:
        for lane in sorted(lanes):
            self._deliveries.note_due(lane, due)
