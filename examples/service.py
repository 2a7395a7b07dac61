"""The agent behind FastAPI. A ticket that one worker pauses, any other can resume.

In this folder, with DATABASE_URL naming a Postgres database:

    python service.py                  # once, to make the checkpointer's tables
    uvicorn service:app --workers 4

It has no authentication. A real service takes the tenant from the caller's credentials, not from the path.
"""

import os
import uuid
from contextlib import asynccontextmanager

from agent import builder
from fastapi import FastAPI, HTTPException, Request
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.types import Command
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel

import stepwise

DATABASE_URL = os.environ["DATABASE_URL"]


@asynccontextmanager
async def lifespan(app: FastAPI):
    options = {"autocommit": True, "row_factory": dict_row}
    async with AsyncConnectionPool(DATABASE_URL, kwargs=options, open=False) as pool:
        yield {"graph": stepwise.wrap(builder.compile(checkpointer=AsyncPostgresSaver(pool)))}


app = FastAPI(lifespan=lifespan)


class NewTicket(BaseModel):
    text: str


class Verdict(BaseModel):
    approved: bool


def thread(tenant: str, ticket: uuid.UUID):
    return {"configurable": {"thread_id": f"{tenant}/{ticket}"}}


@app.post("/{tenant}/tickets")
async def open_ticket(tenant: str, new: NewTicket, request: Request):
    ticket = uuid.uuid4()
    with stepwise.scope(tenant=tenant):
        state = await request.state.graph.ainvoke({"text": new.text}, thread(tenant, ticket))
    return {"ticket": ticket, "reply": state["reply"], "worker": os.getpid()}


@app.post("/{tenant}/tickets/{ticket}")
async def judge_reply(tenant: str, ticket: uuid.UUID, verdict: Verdict, request: Request):
    graph, config = request.state.graph, thread(tenant, ticket)
    if not (await graph.aget_state(config)).interrupts:
        raise HTTPException(404, "No such ticket is waiting for approval.")
    with stepwise.scope(tenant=tenant):
        state = await graph.ainvoke(Command(resume=verdict.approved), config)
    return {"reply": state["reply"], "approved": state["approved"], "worker": os.getpid()}


if __name__ == "__main__":
    with PostgresSaver.from_conn_string(DATABASE_URL) as saver:
        saver.setup()
