"""The processes of a fleet: gateway, replicas and controller, and the link between the first two."""
