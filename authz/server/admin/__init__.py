"""Administrative operations, which the CLI and the console both call."""
