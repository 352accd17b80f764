"""A FastAPI agent backend whose approvals persist across restarts. It responds with Vercel's UI stream.

    pip install fastapi uvicorn
    python examples/fastapi_agent.py --demo    # or --model anthropic/claude-sonnet-4-5
    curl -N localhost:8000/chats/a --json '{"revision": 0, "prompt": "Refund order 7"}'
    curl localhost:8000/chats/a    # the revision and the pending calls
    curl -N localhost:8000/chats/a --json '{"revision": 1, "approvals": {"CALL_ID": true}}'

Each turn consumes one revision, so a repeated submission returns 409 and an approved call runs at most once.
Run one process per database. The endpoints have no authentication: add your own.
"""

import argparse
import json
import logging
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

import modelport as mp
from modelport.integrations import vercel_ui

MAX_STEPS = 20
INTERRUPTED_MESSAGE = "The server stopped during this call. It may or may not have taken effect."

log = logging.getLogger(__name__)
router = APIRouter()


def refund_order(order_id: int) -> str:
    """Refund an order."""
    return f"Refunded order {order_id}."


class Turn(BaseModel):
    """The request body of one turn: a `prompt`, or `approvals` for each pending call."""

    revision: int = Field(ge=0, lt=2**31)
    prompt: str = Field(default="", max_length=100_000)
    approvals: dict[str, bool] = {}


class ChatStore:
    """A SQLite store of chats. No method awaits, so each is atomic on the event loop."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._running_chat_ids: set[str] = set()
        database.execute("CREATE TABLE IF NOT EXISTS chats (id PRIMARY KEY, revision, history, pending)")

    def load_chat(self, chat_id: str) -> tuple[int, Sequence[mp.Message], list[dict[str, Any]]]:
        """Return the revision, the history and the pending calls."""
        query = "SELECT revision, history, pending FROM chats WHERE id = ?"
        row = self._database.execute(query, [chat_id]).fetchone()
        return (row[0], mp.unwrap(mp.loads(row[1])), json.loads(row[2])) if row else (0, (), [])

    def begin_turn(self, chat_id: str, turn: Turn) -> Sequence[mp.Message]:
        """Consume `turn.revision`, and return the messages to send."""
        revision, history, pending_calls = self.load_chat(chat_id)
        if turn.revision != revision or chat_id in self._running_chat_ids:
            raise HTTPException(409, f"`revision` must be {revision}, and no turn may be in progress.")
        if turn.approvals.keys() != {call["id"] for call in pending_calls} or bool(turn.prompt) == bool(
            pending_calls
        ):
            raise HTTPException(422, "Send `approvals` for every pending call, or else a `prompt`.")
        messages = history if pending_calls else [*history, mp.user(turn.prompt)]
        # This is committed before any tool runs, so a crash cannot leave an approved call pending.
        results = [mp.tool_result(call["id"], INTERRUPTED_MESSAGE, is_error=True) for call in pending_calls]
        self._save_chat(chat_id, revision + 1, [*messages, *results], ())
        self._running_chat_ids.add(chat_id)
        return messages

    def end_turn(self, chat_id: str, turn: Turn, stream: mp.AsyncStream) -> None:
        """Store the result of `turn`, unless it is already stored."""
        if chat_id in self._running_chat_ids and self.load_chat(chat_id)[0] == turn.revision + 1:
            self._running_chat_ids.remove(chat_id)
            self._save_chat(chat_id, turn.revision + 1, stream.messages, stream.deferred_calls)

    def _save_chat(
        self, chat_id: str, revision: int, history: Sequence[mp.Message], pending_calls: Sequence[mp.ToolCall]
    ) -> None:
        row = [chat_id, revision, mp.dumps(history), json.dumps([mp.to_json(call) for call in pending_calls])]
        self._database.execute("REPLACE INTO chats VALUES (?, ?, ?, ?)", row)


def report_error(error: BaseException) -> str:
    """Log `error`, which contains provider details, and return a generic message for the browser."""
    log.warning("The turn failed: %s", error)
    return "The request failed. Try again."


async def open_turn(chat_id: str, turn: Turn, request: Request) -> AsyncIterator[AsyncIterator[str]]:
    """Yield the turn's SSE frames. FastAPI resumes this generator after the response or a disconnect."""
    llm: mp.AsyncLLM = request.app.state.llm
    store: ChatStore = request.app.state.store
    stream = llm.stream(
        mp.Request(store.begin_turn(chat_id, turn), tools=request.app.state.tools, permission={"*": "ask"}),
        max_steps=MAX_STEPS,
        approve=lambda call: mp.DEFER,
        approvals=turn.approvals or None,
        restart=True,
    )

    async def encode_turn() -> AsyncIterator[str]:
        async for frame in vercel_ui.encode_stream(stream, format_error=report_error):
            yield frame
        store.end_turn(chat_id, turn, stream)  # Before the response ends, so that the next turn is accepted.

    try:
        async with stream:
            yield encode_turn()
    finally:
        store.end_turn(chat_id, turn, stream)


@router.post("/chats/{chat_id}")
async def post_turn(frames: Annotated[AsyncIterator[str], Depends(open_turn)]) -> StreamingResponse:
    return StreamingResponse(frames, headers=vercel_ui.HEADERS)


@router.get("/chats/{chat_id}")
async def get_chat(chat_id: str, request: Request) -> dict[str, Any]:
    store: ChatStore = request.app.state.store
    revision, _, pending_calls = store.load_chat(chat_id)
    return {"revision": revision, "pending": pending_calls}


def create_app(
    database_path: Path,
    layer: mp.Layer | None = None,
    model: str | None = None,
    tools: Sequence[Callable[..., Any]] = (refund_order,),
) -> FastAPI:
    """Create the app. All requests share one client and its connection pool."""

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncGenerator[None]:
        with closing(sqlite3.connect(database_path, autocommit=True)) as database:
            async with mp.AsyncLLM(layer, model) as llm:
                app.state.llm, app.state.store, app.state.tools = llm, ChatStore(database), tools
                yield

    app = FastAPI(lifespan=manage_lifespan)
    app.include_router(router)
    return app


def build_demo_layer() -> mp.Layer:
    """Return a layer with a scripted model, which needs no key."""
    call = mp.testing.Call("refund_order", {"order_id": 7})
    model = mp.testing.ScriptedModel(
        then=lambda sent_request: (
            call if isinstance(sent_request.messages[-1], mp.UserMessage) else "The request is complete."
        )
    )
    return model.layer(real_time=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve an agent whose tool calls need approval.")
    parser.add_argument("--model", help="provider/model; the default model if omitted")
    parser.add_argument("--demo", action="store_true", help="respond from a script, with no key")
    parser.add_argument("--database", type=Path, default=Path("chats.sqlite"))
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    layer = build_demo_layer() if options.demo else None
    uvicorn.run(create_app(options.database, layer, options.model), port=options.port)


if __name__ == "__main__":
    main()
