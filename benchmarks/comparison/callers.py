"""Sync and async callers with one coroutine interface, so that each workload supports both modes."""


class SyncCaller:
    """Runs a coroutine that never suspends. Each concurrent stream runs in a thread."""

    is_async = False

    def run_coroutine(self, coroutine):
        try:
            coroutine.send(None)
        except StopIteration as stop_iteration:
            return stop_iteration.value

    async def collect_deltas(self, library, messages, tools):
        return list(library.iter_deltas(messages, tools))

    async def generate_reply(self, library, messages):
        return library.generate_reply(messages)

    async def call_with_callback(self, library, messages, on_delta):
        return [on_delta(delta) for delta in library.iter_deltas(messages, [])]

    async def call_concurrently(self, library, messages, stream_count):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(stream_count) as executor:
            return list(executor.map(lambda _: list(library.iter_deltas(messages, [])), range(stream_count)))


class AsyncCaller:
    """Runs on asyncio's default event loop. Each concurrent stream has a task."""

    is_async = True

    def run_coroutine(self, coroutine):
        import asyncio

        return asyncio.new_event_loop().run_until_complete(coroutine)

    async def collect_deltas(self, library, messages, tools):
        return [delta async for delta in library.iter_deltas_async(messages, tools)]

    async def generate_reply(self, library, messages):
        return await library.generate_reply(messages)

    async def call_with_callback(self, library, messages, on_delta):
        return [on_delta(delta) async for delta in library.iter_deltas_async(messages, [])]

    async def call_concurrently(self, library, messages, stream_count):
        import asyncio

        return await asyncio.gather(
            *(self.collect_deltas(library, messages, []) for _ in range(stream_count))
        )


CALLER_BY_MODE = {"sync": SyncCaller(), "async": AsyncCaller()}
