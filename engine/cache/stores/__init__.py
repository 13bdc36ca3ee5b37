"""Keeps KV pages outside the device's pool. `TieredKVStore` stacks the tiers, and each kind of tier has a module."""
