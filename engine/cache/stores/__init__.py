"""KV pages outside the pool: `Store` stacks tiers, and each kind of tier has a file."""
