"""Caches for the results that each new server in a test process would compute again."""

import functools
from types import MethodType

import argon2
import sqlalchemy
from sqlalchemy.util import LRUCache
from werkzeug.routing import Rule

from authz.server.store import backend


def cache_password_verification(patch):
    """Verify each correct pair of hash and password once, because most tests share one pair."""
    patch.setattr(argon2.PasswordHasher, "verify", functools.cache(argon2.PasswordHasher.verify))


def cache_compiled_routes(patch):
    """Compile the matcher and the URL builders of each Flask route once."""
    compile_rule, compiled_rules = Rule.compile, {}

    def load_compiled_rule(rule):
        key = rule.rule, rule.subdomain, rule.host, rule.merge_slashes, repr(rule.defaults)
        if key not in compiled_rules:
            compile_rule(rule)
            compiled_rules[key] = rule
        source = compiled_rules[key]
        rule._parts, rule._trace = source._parts, source._trace
        rule._converters = source._converters
        rule._build = MethodType(source._build.__func__, rule)
        rule._build_unknown = MethodType(source._build_unknown.__func__, rule)

    patch.setattr(Rule, "compile", load_compiled_rule)


class _StatementCache(LRUCache):
    """SQLAlchemy's statement cache, keyed by the dialect's name instead of its instance."""

    def get(self, key, default=None):
        return super().get((key[0].name, *key[1:]), default)

    def __setitem__(self, key, statement):
        super().__setitem__((key[0].name, *key[1:]), statement)


def cache_compiled_statements(patch):
    """Compile each SQL statement once per dialect, instead of once per engine."""
    options = {"compiled_cache": _StatementCache(2000)}
    create_engine = functools.partial(sqlalchemy.create_engine, execution_options=options)
    patch.setattr(backend, "create_engine", create_engine)
