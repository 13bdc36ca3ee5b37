"""Building the Serve applications, and launching them on an embedded or an existing Ray cluster."""
