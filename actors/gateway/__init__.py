"""The gateway: validates, tokenizes and routes each call, and owns its stream to the end."""
