"""The messages that gateways, replicas and the controller exchange, and the connections that carry them."""
