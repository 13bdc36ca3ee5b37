"""torch's symmetric memory as its source describes it, over shared host memory."""

import torch
from torch import distributed as dist


class FakeSymmetricHandle:
    def __init__(self, buffers, group):
        self.buffers = buffers
        self.barriers = 0
        self._group = group

    def get_buffer(self, rank, sizes, dtype):
        return self.buffers[rank].view(dtype).view(sizes)

    def barrier(self, channel, timeout_ms):
        assert timeout_ms > 0, "torch would wait for ever"
        self.barriers += 1
        dist.barrier(self._group)


class FakeSymmetricMemory:
    """Stands in for `SymmetricMemory`. A `fault` befalls the last rank alone."""

    def __init__(self, peers, fault=None):
        self._peers = peers
        self._fault = fault if peers.rank_in_group == peers.world_size - 1 else None
        self._memory = peers.share_tensor(peers.world_size, 8 << 20, torch.uint8)
        self.handle = None

    def gpu_uuid(self):
        self._fail_at("identify")
        return f"GPU-{0 if self._fault == 'shared GPU' else self._peers.rank_in_group}"

    def allocate(self, size):
        self._fail_at("allocate")
        return self._memory[self._peers.rank_in_group, :size]

    def rendezvous(self, buffer, group):
        """Like torch's, it ends with a wait on the group's store, which a rank that has failed never reaches."""
        self._fail_at("rendezvous")
        store = group.get_group_store()
        store.set(f"mapped/{self._peers.rank_in_group}", "")
        store.wait([f"mapped/{rank}" for rank in range(self._peers.world_size)])
        buffers = list(self._memory[:, : len(buffer)])
        if self._fault == "stale reads":
            buffers[0] = torch.zeros_like(buffer)
        if self._fault == "other memory":
            buffers[self._peers.rank_in_group] = torch.zeros_like(buffer)
        self.handle = FakeSymmetricHandle(buffers, group)
        return self.handle

    def _fail_at(self, step):
        if self._fault == step:
            raise RuntimeError(f"CUDA driver error in {step}")
