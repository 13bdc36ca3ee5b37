"""A trainer with a Ray cluster of its own, which starts fleets on its devices. It is a script, since it owns Ray.

The cluster's GPUs are only Ray's count of them. The device `pretend` reserves one, and computes on the CPU.
"""

import asyncio
import os
import sys
from pathlib import Path

import psutil
import pytest
import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from shoal_verl_server import ShoalServer, push_weights

import shoal
from shoal.actors.protocol.remote_methods import FLEET_NAMESPACE
from tests.support.services.server import HttpTestClient, wait_for
from tests.support.training.weight_versions import PROMPT, weight_versions

SETTINGS = {"device": "pretend", "kv_cache_memory_bytes": "8MiB", "max_model_len": 128, "rank_timeout": 60}


@ray.remote(num_cpus=0, num_gpus=0.5)
class TrainerWorker:
    def gpu(self):
        return str(ray.get_gpu_ids()[0])


def start_worker(group, bundle, **options):
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    return TrainerWorker.options(scheduling_strategy=strategy, **options).remote()


def gpus_by_process(folder):
    """Returns the GPU that each living rank saw when it opened its device."""
    return {int(file.name): file.read_text() for file in folder.iterdir() if is_alive(int(file.name))}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def named_actors():
    return ray.util.list_named_actors(all_namespaces=True)


def share_bundles(group, ranks_folder, versions):
    """Two ranks run on two of the trainer's three bundles, through a failure, a sleep and an update."""
    first = next(versions)
    model = str(first.folder)
    workers = [start_worker(group, bundle) for bundle in (2, 0)]
    gpus = ray.get([worker.gpu.remote() for worker in workers])
    with pytest.raises(shoal.StartupError, match="2 ranks, and only 1"):
        shoal.colocate(model, group, [1], tensor_parallel_size=2, **SETTINGS)
    with pytest.raises(shoal.StartupError, match="different indexes"):
        shoal.colocate(model, group, [0, 3], **SETTINGS)

    with shoal.colocate(model, group, [2, 0], tensor_parallel_size=2, **SETTINGS) as fleet:
        http = HttpTestClient(int(fleet.url.rpartition(":")[2]), None)
        (replica,) = http.replicas()
        pids = [rank["pid"] for rank in replica["ranks"]]
        assert gpus_by_process(ranks_folder) == dict(zip(pids, gpus, strict=True))
        # The ranks have left the rest of each bundle's GPU to the trainer.
        assert ray.get(start_worker(group, 2).gpu.remote()) == gpus[0]

        # A restarted controller knows that the devices are taken, so the replacement waits for them.
        (controller,) = [name for name in serve.status().applications if "." not in name]  # the gateways' name too
        ray.kill(ray.get_actor(controller, FLEET_NAMESPACE), no_restart=False)
        second = next(versions)
        wait_for(lambda: http.call("/release_memory_occupation", {}).status == 200)
        fleet.client.update_weights(second.model, "second")
        fleet.client.wake()
        assert http.call("/admin/configure", {"settings": {"max-num-seqs": 7}}).status == 200

        def is_replaced():
            running = gpus_by_process(ranks_folder)
            assert len(set(running.values())) == len(running)
            return len(running) == 2 and not running.keys() & pids

        wait_for(is_replaced)
        (rollout,) = fleet.client.generate([PROMPT], max_tokens=12, seed=7, ignore_eos=True)
        assert rollout.logprobs == pytest.approx([logprob for _, logprob in second.fresh()], abs=1e-4)  # of one rank
        assert sorted(gpus_by_process(ranks_folder).values()) == sorted(gpus)
    wait_for(lambda: not gpus_by_process(ranks_folder) and not named_actors(), 20)
    assert ray.get([worker.gpu.remote() for worker in workers]) == gpus


async def replay_verl(group, ranks_folder, versions):
    """Makes the calls of verl 0.10's trainer, in their order, on a worker that has taken the whole of its GPU."""
    worker = start_worker(group, 1, num_gpus=1)
    settings = SETTINGS | {"model": str(next(versions).folder)}
    server = ray.remote(ShoalServer).options(num_cpus=0).remote(settings, 12, {"ignore_eos": True}, sleeps=True)
    assert len(set(await asyncio.gather(*(server.start.remote([worker]) for _ in range(2))))) == 1
    assert list(gpus_by_process(ranks_folder).values()) == [await worker.gpu.remote()]
    client = shoal.AsyncClient(**await server.client_options.remote())

    def generate():
        sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}
        request = {"request_id": "r", "session_id": "s", "image_data": None, "video_data": None}
        return server.generate.remote(prompt_ids=PROMPT, sampling_params=sampling | {"seed": 7}, **request)

    def assert_generated_by(output, weights, step):
        assert list(zip(output["token_ids"], output["log_probs"], strict=True)) == weights.fresh()
        assert output["stop_reason"] == "length" and set(output["extra_fields"].values()) == {step}

    # On the trainer's GPUs, the training engine gives the weights.
    weights = next(versions)
    await server.sleep.remote()
    await server.wake_up.remote(["weights"])
    await push_weights(client, iter(weights.model.state_dict().items()), 1, "auto")
    await server.wake_up.remote(["kv_cache"])
    assert_generated_by(await generate(), weights, 1)

    # On other GPUs, a checkpoint engine gives them while requests wait.
    weights = next(versions)

    async def receive_weights():
        for pair in weights.model.state_dict().items():
            yield pair

    await server.abort_all_requests.remote(reject_request=True)
    assert (await generate())["stop_reason"] == "aborted"
    await server.abort_all_requests.remote(reject_request=False)
    await server.release_kv_cache.remote()
    waiting = generate()
    await push_weights(client, receive_weights(), 2, "auto")
    await server.resume_kv_cache.remote()
    await server.resume_generation.remote()
    assert_generated_by(await waiting, weights, 2)

    # The fleet does not outlive the process that started it.
    ray.kill(server)
    wait_for(lambda: not gpus_by_process(ranks_folder) and not serve.status().applications)
    wait_for(lambda: all(actor["namespace"] != FLEET_NAMESPACE for actor in named_actors()))


def main(folder):
    ray.init(
        "local", num_cpus=0, num_gpus=4, resources={"TPU": 0}, include_dashboard=False, object_store_memory=80 << 20
    )
    group = ray.util.placement_group([{"GPU": 1}] * 3)
    ranks_folder = Path(os.environ["PRETEND"])
    versions = weight_versions(folder)
    share_bundles(group, ranks_folder, versions)
    asyncio.run(replay_verl(group, ranks_folder, versions))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
