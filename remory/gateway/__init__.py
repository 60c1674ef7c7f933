"""Reserved for the HTTP API and the proxy."""
