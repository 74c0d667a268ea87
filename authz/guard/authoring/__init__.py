"""Policy generation and linting for `authz policy`.

The guard does not import this package at run time.
"""
