"""The fleet's end of vLLM's stateless process group, over which TRL, SkyRL and prime-rl broadcast weights."""
