"""Takes LoRA adapters from the source that a user names, through the fleet's store, to a slot on every worker."""
