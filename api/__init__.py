"""The wire formats: from a request body to engine requests, and from their outputs to a reply."""
