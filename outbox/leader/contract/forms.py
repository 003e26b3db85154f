"""Gives the blocking, futures and asyncio forms one interface, so that one rule checks them all."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from outbox.leader.election import Election

Action = Callable[[], Any]
Runner = Callable[[Election, Action], Any]


@dataclass(frozen=True)
class Form:
    name: str
    run: Runner
    run_if_leader: Runner


def _on_a_pool(submit: Callable[..., Any]) -> Runner:
    def run(election: Election, action: Action) -> Any:
        with ThreadPoolExecutor(1) as pool:
            return submit(election, pool, action).result()

    return run


def _on_a_loop(run_async: Callable[..., Any]) -> Runner:
    def run(election: Election, action: Action) -> Any:
        async def awaited() -> Any:
            return action()

        return asyncio.run(run_async(election, awaited))

    return run


FORMS = (
    Form("blocking", Election.run, Election.run_if_leader),
    Form("futures", _on_a_pool(Election.submit), _on_a_pool(Election.submit_if_leader)),
    Form("asyncio", _on_a_loop(Election.run_async), _on_a_loop(Election.run_if_leader_async)),
)
