"""`outbox.django`. The scenario fails if the backend renames the state that handlers set."""

import shutil
from pathlib import Path

import pytest

from tests.support.stack import ROOT
from tests.support.waiting import wait_for


def test_atomic_blocks_model_payloads_and_transactional_handlers(stack):
    script = stack.run("python", "-P", Path(__file__).with_name("scenario.py"))
    assert script.wait() == 0, script.log
    assert "an on_commit hook raised" in script.log
    assert "all held" in script.log


@pytest.mark.compat
def test_a_standalone_worker_sets_django_up_for_its_handlers(db, outbox, stack, start):
    shutil.copytree(ROOT / "examples/django_shop", stack.folder, dirs_exist_ok=True)
    (stack.folder / "shop/__init__.py").write_text("")  # a project without Celery
    start(
        DJANGO_SETTINGS_MODULE="shop.settings",
        MONGO_URL=stack.env["OUTBOX_MONGO_URL"],
        OUTBOX_HANDLERS="shop.handlers",
    )
    outbox.publish("order.paid", {"customer": "ada", "cents": 5})
    assert wait_for(db.shop_account.find_one) == {"_id": "ada", "cents": 5}
