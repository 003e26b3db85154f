"""The ways to run something as leader."""

import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, ParamSpec, overload

from outbox.errors import ConfigurationError, InvalidInput
from outbox.leader import asynchronous
from outbox.leader.backend import Candidate, CandidateRegistry, LeaseBackend
from outbox.leader.campaign import Campaign, CampaignRunner
from outbox.leader.candidacy import Candidacy
from outbox.leader.lease import Lease
from outbox.leader.metrics import ElectionEvent, Reporter
from outbox.leader.options import ElectionOptions, checked_label, full_name, positive_seconds
from outbox.leader.outcomes import Elected, Failed, Skipped, T
from outbox.leader.policies import Policy
from outbox.leader.term import Term
from outbox.model.durations import Duration, to_seconds
from outbox.model.numbers import whole_number

P = ParamSpec("P")

MAX_SLOTS = 256


class Election:
    """Runs an action on at most `slots` nodes at once.

    It keeps no state between calls, so threads, tasks and forked workers may share one.
    Each call competes for itself, also against another call in the same process.
    """

    def __init__(
        self,
        backend: LeaseBackend,
        name: str,
        *,
        lease_time: Duration = 30,
        wait_time: Duration = 0,
        retry_interval: Duration = 0.25,
        min_hold: Duration = 0,
        renew: bool = True,
        slots: int = 1,
        policy: Policy | None = None,
        candidate_time: Duration = 60,
        environment: str | None = None,
        tenant: str | None = None,
        node: str | None = None,
        observer: Callable[[ElectionEvent], object] | None = None,
    ) -> None:
        if isinstance(backend, type) or not isinstance(backend, LeaseBackend):
            raise InvalidInput(
                f"a {type(backend).__name__} is no lease backend: pass MongoLeases(db), "
                "RedisLeases(url), SqlLeases(url), EtcdLeases(url), KubernetesLeases(namespace), "
                "MemoryLeases() or a LeaseBackend of your own"
            )
        if policy is not None:
            if isinstance(policy, type) or not callable(policy):
                raise InvalidInput(f"policy is {policy!r}: pass an instance, such as Scored()")
            if not isinstance(backend, CandidateRegistry):
                raise ConfigurationError(
                    f"{type(backend).__name__} keeps no candidates: "
                    "implement CandidateRegistry, or leave out the policy"
                )
        name = full_name(name, environment, tenant)
        self._options = ElectionOptions(
            backend=backend,
            name=name,
            slots=whole_number("slots", slots, 1, MAX_SLOTS),
            lease_time=positive_seconds("lease_time", lease_time),
            wait_time=to_seconds(wait_time, "wait_time"),
            retry_interval=positive_seconds("retry_interval", retry_interval),
            min_hold=to_seconds(min_hold, "min_hold"),
            renew=renew,
            label=None if node is None else checked_label("node", node),
            policy=policy,
            candidate_time=positive_seconds("candidate_time", candidate_time),
            report=Reporter(name, observer),
        )

    @property
    def name(self) -> str:
        """The election's name, with its prefix."""
        return self._options.name

    def run(self, action: Callable[[], T]) -> Elected[T] | Skipped | Failed:
        """Run the action if elected, and say how it went. Only interruptions are raised."""
        term = Term(self._options)
        try:
            with term.leading() as lease:
                if lease is None:
                    return Skipped()
                value = _refuse_coroutine(action())
        except CancelledError:
            raise
        except Exception as error:
            return Failed(error, started=term.started)
        return term.result(value)

    def run_if_leader(self, action: Callable[[], T]) -> T | None:
        """Return the action's value, or None if another node leads. Errors are raised."""
        return _value(self.run(action))

    @contextmanager
    def hold(self) -> Iterator[Lease | None]:
        """Hold the lease for a block. Yields None if another node leads: the block must check."""
        with Term(self._options).leading() as lease:
            yield lease

    def submit(
        self, executor: Executor, action: Callable[[], T]
    ) -> Future[Elected[T] | Skipped | Failed]:
        """`run` on a thread pool. The lease is taken only when a thread is free for the action."""
        return executor.submit(contextvars.copy_context().run, lambda: self.run(action))

    def submit_if_leader(self, executor: Executor, action: Callable[[], T]) -> Future[T | None]:
        """`run_if_leader` on a thread pool."""
        return executor.submit(contextvars.copy_context().run, lambda: self.run_if_leader(action))

    async def run_async(self, action: Callable[[], Awaitable[T]]) -> Elected[T] | Skipped | Failed:
        """`run` for asyncio. A lost lease cancels the action, and gives `Failed(LeaseLost)`."""
        term = Term(self._options)
        try:
            async with asynchronous.leading(term) as lease:
                if lease is None:
                    return Skipped()
                value = await action()
        except CancelledError:
            raise
        except Exception as error:
            return Failed(error, started=term.started)
        return term.result(value)

    async def run_if_leader_async(self, action: Callable[[], Awaitable[T]]) -> T | None:
        """`run_if_leader` for asyncio. A lost lease cancels the action, and raises `LeaseLost`."""
        return _value(await self.run_async(action))

    @asynccontextmanager
    async def hold_async(self) -> AsyncIterator[Lease | None]:
        """`hold` for asyncio. A lost lease cancels the block, and raises `LeaseLost`."""
        async with asynchronous.leading(Term(self._options)) as lease:
            yield lease

    @overload
    def guard(
        self, function: Callable[P, Coroutine[Any, Any, T]]
    ) -> Callable[P, Coroutine[Any, Any, T | None]]: ...

    @overload
    def guard(self, function: Callable[P, T]) -> Callable[P, T | None]: ...

    def guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate a function, so that each call goes through `run_if_leader`."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(
                "a generator would run after the release: use hold() around its loop"
            )

        def blocking(*args: Any, **kwargs: Any) -> Any:
            return self.run_if_leader(lambda: function(*args, **kwargs))

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            return await self.run_if_leader_async(lambda: function(*args, **kwargs))

        guarded: Any = awaiting if inspect.iscoroutinefunction(function) else blocking
        functools.update_wrapper(guarded, function)
        guarded.__signature__ = inspect.signature(function)  # Celery checks calls against it.
        return guarded  # type: ignore[no-any-return]

    def campaign(self, action: Callable[[], object]) -> AbstractContextManager[Campaign]:
        """Compete on a thread for as long as the block lasts, and run the action whenever elected.

        The action must return when `current_lease().lost` turns true. The end of the block makes
        it true, waits for the action, and releases the lease.
        """
        if not callable(action) or inspect.iscoroutinefunction(action):
            raise InvalidInput(
                f"action is {action!r}: pass a blocking function, or use campaign_async()"
            )
        return CampaignRunner(self._options).on_thread(lambda: _refuse_coroutine(action()))

    def campaign_async(
        self, action: Callable[[], Awaitable[object]]
    ) -> AbstractAsyncContextManager[Campaign]:
        """`campaign` for asyncio. A lost lease, or the end of the block, cancels the action."""
        if not callable(action):
            raise InvalidInput(f"action is {action!r}: pass the async function, without calling it")
        return CampaignRunner(self._options).on_task(action)

    def candidacy(self) -> AbstractContextManager[None]:
        """Stay registered for a block, also between runs, and withdraw at its end."""
        return Candidacy(self._options).registered()

    def candidates(self) -> list[Candidate]:
        """List the live candidates, oldest first."""
        return Candidacy(self._options).candidates()


def _refuse_coroutine(value: T) -> T:
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidInput("the action is async and would run after the release: use run_async()")
    return value


def _value(result: Elected[T] | Skipped | Failed) -> T | None:
    if isinstance(result, Failed):
        raise result.error
    return result.value if isinstance(result, Elected) else None
