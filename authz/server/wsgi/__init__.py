"""The WSGI layer of the API endpoints: responses, OAuth errors and metrics."""
