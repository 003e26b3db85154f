"""The senders set and call these undocumented names. Setting one that is gone would do nothing."""

import asyncio
import inspect

import aiohttp
from aiohttp.client_proto import ResponseHandler
from kombu import Connection


def test_aiohttp_still_reads_the_name_that_the_webhook_sender_sets():
    async def look():
        async with aiohttp.TCPConnector() as connector:
            return connector._factory.func

    assert asyncio.run(look()) is ResponseHandler
    assert "self._factory" in inspect.getsource(aiohttp.TCPConnector._create_direct_connection)


def test_kombu_still_has_the_names_that_the_broker_sender_calls(redis_url):
    with Connection(f"{redis_url};{redis_url}") as connection:
        assert len(connection.alt) == 2
        channel = connection.default_channel
        channel.exchange_declare("shop", type="topic")
        assert not channel.typeof("shop").lookup(channel.get_table("shop"), "shop", "key", None)
