"""Connects the ranks of a replica, and keeps them running the same steps.

Each step's batch travels by shared memory within a node and by TCP across nodes. All-reduces use shared memory inside
the recorded step on one CPU node, gloo with no recording across CPU nodes, and symmetric memory or NCCL inside graphs
on CUDA. Logits, which go only to the engine's leader, and tokens for experts use shared memory, gloo and NCCL in those
three cases, or DeepEP for the experts. Pipeline stages use gloo on CPUs and NCCL on CUDA. Experts that move always use
gloo, through host memory.

Ranks are numbered so that tensor-parallel ones are neighbours. An idle data-parallel engine still steps with the
others, on one token of padding.
"""
