"""The HTTP server, and the limits on the memory, threads and event-loop time that calls may use."""
