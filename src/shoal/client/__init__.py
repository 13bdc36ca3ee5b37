"""A trainer's client. It loads no Ray, and torch only once it is given tensors."""
