"""Takes new weights from a trainer into the fleet's store, and from there into every worker."""
