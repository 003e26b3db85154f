"""What was released keeps working. test_surface.txt lists it, and additions need no entry."""

from pathlib import Path

from tests.support.surface import NEEDS, surface

RELEASED = set(Path(__file__).with_suffix(".txt").read_text().splitlines())


def breaks(present):
    gone = {fact for fact in RELEASED - present if NEEDS not in fact}
    demands = {fact for fact in present - RELEASED if NEEDS in fact}
    return sorted(gone | {fact for fact in demands if fact.partition(NEEDS)[0] in RELEASED})


def test_nothing_that_was_released_is_gone_or_demands_more(settings):
    assert breaks(surface(settings)) == []


def test_a_removal_and_a_new_demand_are_breaks_and_an_addition_is_not():
    demand = "python outbox.Outbox.publish needs colour"
    assert breaks(RELEASED - {"task outbox.poll"}) == ["task outbox.poll"]
    assert breaks(RELEASED | {demand}) == [demand]
    assert breaks(RELEASED | {"python outbox.New", "python outbox.New needs colour"}) == []
