"""State synchronization with the authorization server, and back-channel requests."""
