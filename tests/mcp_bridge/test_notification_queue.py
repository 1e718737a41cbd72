import asyncio
import json

from mcp_bridge.protocol.notification_queue import NotificationQueue


async def test_slow_reader_receives_the_newest_notifications_in_order():
    written_numbers = []

    async def record_message(message):
        written_numbers.append(json.loads(message)["params"]["n"])
        await asyncio.sleep(0)

    queue = NotificationQueue(record_message)
    for number in range(100):
        queue.notify("notifications/message", {"n": number, "data": "x" * 100_000})
    await queue.flush()

    assert 10 < len(written_numbers) < 50
    assert written_numbers == list(range(100 - len(written_numbers), 100))


async def test_a_full_queue_keeps_its_requests():
    written_messages = []

    async def record_message(message):
        written_messages.append(json.loads(message))

    queue = NotificationQueue(record_message)
    for number in range(100):
        if number % 25 == 0:
            queue.send_request(str(number), "roots/list", {})
        queue.notify("notifications/message", {"data": "x" * 100_000})
    await queue.flush()

    assert [m["id"] for m in written_messages if "id" in m] == ["0", "25", "50", "75"]
    assert len(written_messages) < 54
