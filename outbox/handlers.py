"""Declaring Python functions as endpoints."""

import importlib
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from outbox.entry_points import forget_ours
from outbox.errors import ConfigurationError, InvalidInput
from outbox.model.durations import Duration, to_seconds
from outbox.model.endpoint import DEFAULT_MAX_CONCURRENCY, check_limits
from outbox.model.names import DEFAULT_EXCHANGE, EVERY_TENANT, check_name
from outbox.model.tasks import TASKS_EXCHANGE, TASKS_TENANT
from outbox.model.topology import check_binding_key

Function = TypeVar("Function", bound=Callable[..., Any])


class Retry(Exception):
    """Raise this in a handler to get the event again `after` a delay. It counts as an attempt."""

    def __init__(self, reason: str = "", *, after: Duration | None = None) -> None:
        if not isinstance(reason, str):
            raise InvalidInput(f"give the delay by name: Retry(after={reason!r})")
        super().__init__(reason)
        self.after = None if after is None else to_seconds(after)


class Reject(Exception):
    """Raise this in a handler to fail the delivery for good, with the reason as `lastError`."""


@dataclass(frozen=True, slots=True)
class Handler:
    name: str
    function: Callable[..., Any]
    keys: tuple[str, ...]
    exchange: str
    tenant: str
    transactional: bool = False
    max_concurrency: int = DEFAULT_MAX_CONCURRENCY
    rate_limit: float | None = None
    block_on_failure: bool = False
    # The other options of an endpoint, such as `filter`. They are checked when it is stored.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Returns the application's own MongoDB client.
    client: Callable[[], Any] | None = None
    # Every operation of that client joins the transaction, as an ODM may take no session.
    binds_session: bool = False
    # Wraps each attempt of a plain handler, commit and all, on the handler's thread.
    around: Callable[[], AbstractContextManager[Any]] = nullcontext
    # It passes over the events that a customer's token published.
    own_events_only: bool = False
    # The module that declared it, or the path of the script. Other processes load it from there.
    declared_in: str | None = None
    # The event loop of a test, which an async handler then runs on.
    loop: Any = None

    @property
    def key(self) -> str:
        return handler_key(self.tenant, self.name)

    @property
    def path(self) -> str:
        function = self.function
        return f"{function.__module__}.{getattr(function, '__qualname__', self.name)}"

    @property
    def is_async(self) -> bool:
        call = type(self.function).__call__
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(call)


declared: dict[str, Handler] = {}


def handler_key(tenant: str, name: str) -> str:
    return f"{tenant}:{name}"


def handler(
    name: str,
    *,
    keys: str | Iterable[str],
    transactional: bool = False,
    exchange: str = DEFAULT_EXCHANGE,
    tenant: str | None = None,
    max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
    rate_limit: float | None = None,
    block_on_failure: bool = False,
    client: Callable[[], Any] | None = None,
    **options: Any,
) -> Callable[[Function], Function]:
    """Make a function, plain or async, the endpoint `name` for events that match `keys`.

    It is called with the `Event`. With `transactional=True` it also gets a MongoDB session, and
    what it writes with that session commits together with the delivery's DONE, or not at all.
    It gets every tenant's events, except those that a customer's token published. `tenant="*"`
    includes those, and a name picks one tenant. `client` returns your own MongoDB client, as an
    ODM uses it: then the session is that client's.
    `options` are those that other endpoints have too, such as `filter` and `retry_schedule`.
    """
    check_name("the handler name", name)
    check_name("the exchange", exchange)
    if tenant not in (None, EVERY_TENANT):
        check_name("the tenant", tenant)
    if tenant == TASKS_TENANT or exchange == TASKS_EXCHANGE:
        raise InvalidInput(f"{TASKS_EXCHANGE!r} is reserved for enqueued tasks: use another name")
    if client is not None and hasattr(type(client), "start_session"):
        raise InvalidInput("client must be a function that returns it: write client=lambda: client")
    check_limits(max_concurrency, rate_limit)
    patterns = tuple(map(check_binding_key, [keys] if isinstance(keys, str) else keys))

    def declare(function: Function) -> Function:
        new = Handler(
            name=name,
            function=function,
            keys=patterns,
            exchange=exchange,
            tenant=tenant or EVERY_TENANT,
            transactional=transactional,
            max_concurrency=max_concurrency,
            rate_limit=rate_limit,
            block_on_failure=block_on_failure,
            options=options,
            client=client,
            binds_session=client is not None,
            own_events_only=tenant is None,
            declared_in=_module_being_loaded(),
        )
        _check_signature(new)
        if (old := declared.get(new.key)) and old.path != new.path:
            raise ConfigurationError(
                f"{old.path} and {new.path} are both the handler {name!r}: rename one"
            )
        declared[new.key] = new
        return function

    return declare


def _module_being_loaded() -> str | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and (name := frame.f_globals.get("__name__")):
            is_script = name in ("__main__", "__mp_main__")
            source: str | None = frame.f_globals.get("__file__") if is_script else name
            return source
    return None


def declaring_modules() -> list[str]:
    """Return where this process's handlers were declared, for `load_handlers` in a child."""
    return list(dict.fromkeys(one.declared_in for one in declared.values() if one.declared_in))


def _check_signature(new: Handler) -> None:
    if inspect.isgeneratorfunction(new.function) or inspect.isasyncgenfunction(new.function):
        raise ConfigurationError(f"the handler {new.path} yields, so it would never run: return")
    arguments = ("event", "session") if new.transactional else ("event",)
    try:
        inspect.signature(new.function).bind(*arguments)
    except TypeError:
        raise ConfigurationError(
            f"the handler {new.path} must take ({', '.join(arguments)}), "
            f"since it has transactional={new.transactional}"
        ) from None


def load_handlers(
    modules: Sequence[str], folder: Path | None, of_parent: Iterable[str] = ()
) -> dict[str, Handler]:
    """Import `modules`, and return every handler that the process has declared.

    A child process also loads `of_parent`, which are its parent's `declaring_modules()`.
    """
    # The folder comes last, so that a stray file in it cannot replace an installed package.
    if (path := str(folder or Path.cwd())) not in sys.path:
        sys.path.append(path)
    forget_ours()
    if modules and os.environ.get("DJANGO_SETTINGS_MODULE") and find_spec("django"):
        _set_up_django()
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigurationError(
                f"OUTBOX_HANDLERS names {module!r}, which cannot be imported from {path} or the "
                f"installed packages: {type(error).__name__}: {error}"
            ) from error
    for module in of_parent:
        if module in declaring_modules():
            continue
        if os.sep in module:  # The parent ran it as a script.
            runpy.run_path(module, run_name="__mp_main__")
        else:
            importlib.import_module(module)
    return dict(declared)


def _set_up_django() -> None:
    """A module that imports models can be imported only after this."""
    import django
    from django.apps import apps

    try:
        if not apps.ready:
            django.setup()
    except Exception as error:
        raise ConfigurationError(
            "DJANGO_SETTINGS_MODULE is set, but Django cannot be set up for the handlers: "
            f"{type(error).__name__}: {error}"
        ) from error
