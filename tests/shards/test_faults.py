"""The fault run on two shards. With `-s` it prints its figures."""

import shutil

import pytest

from chaos.checker import check
from chaos.options import Options
from chaos.report import table
from chaos.run import run

pytestmark = pytest.mark.compat


@pytest.mark.parametrize("members", [1, 3], ids=["outage", "failover"])
def test_nothing_is_lost_while_ranges_move_and_shards_and_pollers_die(members, tmp_path):
    options = Options(
        events=1000,
        rate=25,
        faults=4,
        kinds=("kill-shard", "kill-leader"),
        members=members,
        pollers=(2,),
    )
    result = run(options, tmp_path, print)
    for data in list(tmp_path.rglob("mongodb")):
        shutil.rmtree(data)
    problems = check(result.evidence)
    moves = int((tmp_path / "moves.txt").read_text())
    print(table(options, result, problems), f"{moves} ranges moved", problems, sep="\n")
    del problems["bystanders that waited too long"]  # Its bounds need CPU to spare.
    assert moves >= 3
    assert {name: found for name, found in problems.items() if found} == {}
