"""A replica as a Ray Serve deployment: its workers, their engine servers, and their profiler."""
