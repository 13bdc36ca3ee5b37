"""How a gateway's calls share its memory, its threads and its event loop."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from shoal.actors.gateway.server import memory_budget
from shoal.actors.gateway.server.memory_budget import MemoryBudget, MemoryReservation
from shoal.actors.gateway.server.resources import GatewayResources
from shoal.actors.gateway.server.time_slicer import SLICE_SECONDS, TimeSlicer
from shoal.api import memory_quota
from shoal.api.errors import ApiError
from tests.support.harness.local_fleet import async_test, wait_until

MIB = 1 << 20


async def asking(share, size):
    """Returns the task that asks, once it has had the time to be granted."""
    task = asyncio.create_task(share.grow_to(size))
    for _ in range(5):
        await asyncio.sleep(0)
    return task


async def prepare(gateway, size):
    """Makes a call whose preparation, in the pool for images, needs that much memory."""
    with gateway.open_call() as call:
        await call.run_in_thread(
            gateway.thread_pool_for(0, has_images=True), lambda: memory_quota.reserve_scratch(size), 0
        )


@async_test
async def test_a_large_call_waits_for_room_and_a_small_one_passes_it():
    memory = MemoryBudget(100 * MIB)
    first, second, small = (MemoryReservation(memory) for _ in range(3))
    await first.grow_to(500 * MIB)
    waiting = await asking(second, 50 * MIB)
    assert not waiting.done()
    assert (await asking(small, MIB)).done()
    first.resize(0)
    await waiting
    assert memory.used_bytes == 51 * MIB


@async_test
async def test_calls_that_each_hold_a_part_and_want_more_go_one_after_the_other():
    memory = MemoryBudget(100 * MIB)
    shares = [MemoryReservation(memory) for _ in range(3)]
    for share in shares:
        await share.grow_to(25 * MIB)

    async def finish(share):
        await share.grow_to(90 * MIB)
        await asyncio.sleep(0.01)
        assert [other.size_bytes for other in shares].count(90 * MIB) == 1
        share.resize(0)

    await asyncio.gather(*map(finish, shares))
    assert memory.used_bytes == 0


@async_test
async def test_a_call_that_waits_too_long_gets_429(monkeypatch):
    monkeypatch.setattr(memory_budget, "MEMORY_WAIT_SECONDS", 0.01)
    memory = MemoryBudget(100 * MIB)
    await MemoryReservation(memory).grow_to(80 * MIB)
    with pytest.raises(ApiError, match="--gateway-memory-bytes") as refusal:
        await MemoryReservation(memory).grow_to(80 * MIB)
    assert (refusal.value.status, memory.used_bytes) == (429, 80 * MIB)


def test_of_replies_that_outgrow_the_budget_the_first_and_the_small_go_on():
    memory = MemoryBudget(100 * MIB)
    shares = [MemoryReservation(memory) for _ in range(3)]
    for share, size in zip(shares, (60, 60, 1), strict=True):
        share.resize(size * MIB)
    assert list(map(memory.should_evict, shares)) == [False, True, False]


@pytest.mark.parametrize("status", [499, 504])
@async_test
async def test_abandoned_work_stops_and_holds_its_memory_until_then(status):
    gateway = GatewayResources(SimpleNamespace(gateway_memory_bytes=100 * MIB))
    begun = threading.Event()
    go_on = threading.Event()
    steps = []

    def work():
        memory_quota.reserve_for_request(10 * MIB)
        begun.set()
        go_on.wait()
        memory_quota.reserve_scratch(0)
        steps.append("after")

    with gateway.open_call() as call:
        preparing = asyncio.ensure_future(call.run_in_thread(gateway.thread_pool_for(0, False), work, 0))
        await wait_until(begun.is_set)
        call.set_timeout(0.001 if status == 504 else None)
        with pytest.raises(ApiError) as ending:
            await call.run_with_deadline(preparing, (lambda: asyncio.sleep(0)) if status == 499 else None)
    await asyncio.wait([preparing])
    held = gateway.memory_budget.used_bytes
    go_on.set()
    await wait_until(lambda: gateway.memory_budget.used_bytes == 0)
    assert (ending.value.status, steps) == (status, [])
    assert held >= 10 * MIB


@async_test
async def test_work_that_waits_for_memory_leaves_its_thread_to_a_smaller_call():
    gateway = GatewayResources(SimpleNamespace(gateway_memory_bytes=100 * MIB))
    holder = MemoryReservation(gateway.memory_budget)
    await holder.grow_to(70 * MIB)

    large = [asyncio.create_task(prepare(gateway, 50 * MIB)) for _ in range(12)]
    await asyncio.sleep(0)
    await prepare(gateway, MIB)
    assert not any(task.done() for task in large)
    large.pop().cancel()
    holder.resize(0)
    await asyncio.gather(*large)
    await wait_until(lambda: gateway.memory_budget.used_bytes == 0)


@async_test
async def test_a_burst_goes_on_in_order_and_leaves_the_loop_to_others_in_between():
    turns = TimeSlicer()
    order = []

    async def step(name, urgent=False):
        await turns.wait_for_turn(urgent)
        order.append(name)
        time.sleep(SLICE_SECONDS)

    tasks = [asyncio.create_task(step(number)) for number in range(50)]
    await asyncio.sleep(0)
    for task in tasks[5:45]:
        task.cancel()
    await step("urgent", urgent=True)
    await asyncio.wait(tasks)
    assert order.index("urgent") < 5
    assert [name for name in order if name != "urgent"] == [*range(5), *range(45, 50)]


@async_test
async def test_more_calls_than_a_pool_has_threads_can_wait_for_memory():
    gateway = GatewayResources(SimpleNamespace(gateway_memory_bytes=1000 * MIB))
    holder = MemoryReservation(gateway.memory_budget)
    await holder.grow_to(700 * MIB)

    calls = [asyncio.create_task(prepare(gateway, 200 * MIB)) for _ in range(100)]
    await wait_until(lambda: len(gateway.memory_budget._waiting) == 72)
    holder.resize(0)
    await asyncio.wait_for(asyncio.gather(*calls), 50)


@async_test
async def test_a_call_that_needs_the_whole_budget_is_served_beside_a_long_stream_and_a_waiting_call():
    memory = MemoryBudget(100 * MIB)
    stream, older, admitted = (MemoryReservation(memory) for _ in range(3))
    for share, size in ((older, 20), (admitted, 20), (stream, 5)):
        await share.grow_to(size * MIB)
    waiting = await asking(older, 90 * MIB)
    assert (await asking(admitted, 90 * MIB)).done()
    assert not (waiting.done() or memory.should_evict(admitted))
    admitted.resize(0)
    await waiting
