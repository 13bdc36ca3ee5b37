"""The gateway validates, tokenizes and routes each API call, and streams its outputs back to the client."""
