"""The handlers of the HTTP routes and gRPC methods."""
