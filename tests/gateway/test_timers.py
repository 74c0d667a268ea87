import asyncio

import uvloop

from authz.gateway.timers import TimerQueue


def test_callbacks_run_in_order_after_their_own_delay_unless_discarded():
    async def run_test():
        loop = asyncio.get_running_loop()
        queue, results = TimerQueue(loop, 0.02), asyncio.Queue()

        def add_callback(name):
            start_time = loop.time()

            def record_call():
                results.put_nowait((name, round(loop.time() - start_time, 3) >= 0.02))

            queue.add_callback(record_call)
            return record_call

        queue.discard_callback(add_callback("discarded"))
        add_callback("first")
        await asyncio.sleep(0.01)
        add_callback("second")
        assert [await results.get(), await results.get()] == [("first", True), ("second", True)]

        add_callback("after the queue was empty")
        assert await results.get() == ("after the queue was empty", True)

    uvloop.run(run_test())
