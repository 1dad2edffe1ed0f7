"""Gateway (`app`) and worker (`python workflow.py`) on Temporal: a workflow per run, with a workflow stream."""

import os
from contextlib import asynccontextmanager
from datetime import timedelta

import uvloop
from ag_ui.core import RunAgentInput
from ag_ui.encoder import EventEncoder
from agent import agent
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.workflow_streams import WorkflowStream, WorkflowStreamClient
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

ADDRESS = os.environ["TEMPORAL_ADDRESS"]
# The defaults, 2 s between batches and 100 ms between polls, could never meet the paced workload's 100 ms.
BATCH, POLL = timedelta(milliseconds=40), timedelta(milliseconds=1)
encoder = EventEncoder()


@activity.defn
async def answer(thread_id: str, run_id: str, props: dict) -> None:
    async with WorkflowStreamClient.from_within_activity(batch_interval=BATCH) as stream:
        events = stream.topic("events", type=str)
        async for event in agent(thread_id, run_id, props):
            events.publish(encoder.encode(event))


@workflow.defn
class AgentRun:
    def __init__(self):
        self.stream = WorkflowStream()

    @workflow.run
    async def run(self, thread_id: str, run_id: str, props: dict) -> None:
        await workflow.execute_activity(
            answer, args=[thread_id, run_id, props], start_to_close_timeout=timedelta(hours=1)
        )
        self.stream.detach_pollers()
        await workflow.wait_condition(workflow.all_handlers_finished)


@asynccontextmanager
async def connected(app):
    app.state.temporal = await Client.connect(ADDRESS)
    yield


app = FastAPI(lifespan=connected)


@app.post("/agent")
async def run(body: RunAgentInput):
    arguments = [body.thread_id, body.run_id, body.forwarded_props]
    await app.state.temporal.start_workflow(AgentRun.run, args=arguments, id=body.run_id, task_queue="runs")

    async def events():
        stream = WorkflowStreamClient.create(app.state.temporal, body.run_id)
        async for item in stream.subscribe(result_type=str, poll_cooldown=POLL):
            yield item.data
            if "RUN_FINISHED" in item.data:
                return

    return StreamingResponse(events(), media_type=encoder.get_content_type())


async def work():
    await Worker(
        await Client.connect(ADDRESS),
        task_queue="runs",
        workflows=[AgentRun],
        activities=[answer],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=3000,
    ).run()


if __name__ == "__main__":
    uvloop.run(work())
