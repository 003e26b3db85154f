import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/guides/producers.md"


def test_the_python_examples_run_on_a_fresh_database(mongo_url, db, stored):
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    program, replaced = re.subn(r'"mongodb://[^"]*"', repr(mongo_url), program)
    assert replaced == 1
    names = {}
    exec(program.replace('"shop"', repr(db.name)), names)
    names["client"].close()
    assert [event.event_id for event in stored()] == ["order-42-paid", "line-1", "line-2"]
