"""Rules for `CandidateRegistry`, and for strategic elections in any form."""

from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from outbox.leader.backend import CandidateRegistry, LeaseBackend
from outbox.leader.contract.forms import Form
from outbox.leader.contract.support import LONG, SHORT, eventually, expect, raising
from outbox.leader.election import Election
from outbox.leader.outcomes import Elected, Skipped
from outbox.leader.policies import FirstRegistered, Policy


class FullBackend(LeaseBackend, CandidateRegistry, Protocol):
    """A backend that keeps both leases and candidates."""


def _figures(backend: FullBackend, name: str) -> list[tuple[str, int, int]]:
    return [(each.node, each.successes, each.failures) for each in backend.candidates(name)]


def _candidate(
    backend: FullBackend, name: str, node: str, policy: Policy, slots: int = 1
) -> Election:
    backend.register(name, node=node, candidate_time=LONG)
    return Election(backend, name, node=node, policy=policy, slots=slots, candidate_time=LONG)


def candidates_keep_their_order_and_figures(backend: FullBackend, name: str) -> None:
    expect(backend.candidates(name), [], "the candidates of an unknown name")
    for node, succeeded in [("z", None), ("$a.b", True), ("z", False), ("$a.b", True), ("z", None)]:
        listed = backend.register(name, node=node, candidate_time=LONG, succeeded=succeeded)
    expect([each.node for each in listed], ["z", "$a.b"], "the answer to a registration")
    expect(_figures(backend, name), [("z", 0, 1), ("$a.b", 2, 0)], "the figures")
    expect(backend.snapshot(name), [], "the holders")


def only_a_finished_action_ends_idleness(backend: FullBackend, name: str) -> None:
    for node in "ab":
        backend.register(name, node=node, candidate_time=LONG)
    eventually(lambda: backend.candidates(name)[1].idle_seconds > SHORT, "idleness to grow")
    backend.register(name, node="a", candidate_time=LONG, succeeded=False)
    ran, waited = backend.register(name, node="b", candidate_time=LONG)
    expect(waited.idle_seconds > ran.idle_seconds + SHORT / 2, True, "the other node is idler")


def an_expired_or_withdrawn_candidate_starts_afresh(backend: FullBackend, name: str) -> None:
    backend.register(name, node="a", candidate_time=SHORT, succeeded=True)
    backend.register(name, node="b", candidate_time=LONG, succeeded=True)
    eventually(lambda: _figures(backend, name) == [("b", 1, 0)], "a candidate to expire")
    backend.register(name, node="a", candidate_time=LONG)
    expect(_figures(backend, name), [("b", 1, 0), ("a", 0, 0)], "the figures")
    for node in "bab":
        backend.withdraw(name, node=node)
    expect(backend.candidates(name), [], "the candidates after they withdrew")


def racing_registrations_are_all_counted(backend: FullBackend, name: str) -> None:
    def register(node: str) -> None:
        backend.register(name, node=node, candidate_time=LONG, succeeded=True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(register, "abcd" * 3))
    expect(sorted(_figures(backend, name)), [(node, 3, 0) for node in "abcd"], "the figures")


def only_the_chosen_run_and_are_scored(backend: FullBackend, name: str, form: Form) -> None:
    a, b, c = (_candidate(backend, name, node, FirstRegistered(), slots=2) for node in "abc")
    expect(form.run(c, lambda: 1), Skipped(), "the third of two")
    expect(form.run(b, lambda: 1), Elected(1), "the second of two")
    form.run(a, raising(KeyError("job")))
    expect(_figures(backend, name), [("a", 0, 1), ("b", 1, 0), ("c", 0, 0)], "the figures")


def nodes_that_disagree_never_both_run(backend: FullBackend, name: str, form: Form) -> None:
    oldest = _candidate(backend, name, "a", FirstRegistered())
    newest = _candidate(backend, name, "b", lambda candidates: candidates[::-1])
    with oldest.hold():
        expect(form.run(newest, lambda: 1), Skipped(), "a winner without the lease")
    expect(form.run(newest, lambda: 1), Elected(1), "a winner with the lease")
