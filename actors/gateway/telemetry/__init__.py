"""Records calls as Prometheus metrics, OpenTelemetry traces and log lines, and measures demand for autoscaling."""
