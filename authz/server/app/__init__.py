"""The composition root, and the dispatcher that routes requests to endpoints and pages."""
