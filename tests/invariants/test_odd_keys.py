"""An ordering key keeps its order in whichever type a producer stores it."""

from uuid import UUID

from bson import Binary, Decimal128, Int64, ObjectId

from tests.invariants.rig import event

_UUID = UUID("0b0e7a52-6c1d-4f0a-9d55-3f6f2f1c8e77")
SPELLINGS = [
    (ObjectId("65a1b2c3d4e5f60718293a4b"), "65a1b2c3d4e5f60718293a4b"),
    (Binary.from_uuid(_UUID), str(_UUID)),
    (Decimal128("123456789012345678901234"), "123456789012345678901234"),
    (Decimal128("1E+40"), str(10**40)),
    (Int64(-7), "-7"),
    (42.0, "42"),
]


def test_keys_of_every_accepted_type_are_delivered(rig):
    rig.events.insert_many([event(text, orderingKey=key) for key, text in SPELLINGS])

    assert sorted(rig.drain()) == sorted(text for _, text in SPELLINGS)


def test_text_waits_for_the_same_key_in_another_type(rig):
    held = {"status": "CLAIMED", "claimToken": "of a leader that died", "seq": 1}
    rig.events.insert_many([event(f"1:{text}", orderingKey=key, **held) for key, text in SPELLINGS])
    rig.events.insert_many([event(f"2:{text}", orderingKey=text, seq=2) for _, text in SPELLINGS])
    assert rig.drain() == []

    rig.expire_claims()
    rig.recover(None)

    assert [event_id[0] for event_id in rig.drain()] == [*"111111222222"]


def test_a_key_with_leading_zeros_does_not_wait_for_the_number(rig):
    rig.events.insert_one(event("held", orderingKey=7, status="CLAIMED", seq=1))
    rig.events.insert_one(event("free", orderingKey="007", seq=2))

    assert rig.drain() == ["free"]
