"""The request bodies of the HTTP routes, and the metadata of a weight bucket."""
