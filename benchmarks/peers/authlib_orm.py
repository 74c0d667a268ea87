"""A typical Authlib client credentials server: a Flask route and the ORM mixins, on SQLite.

Usage: granian --interface wsgi benchmarks.peers.authlib_orm:app
"""

import os

from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.integrations.sqla_oauth2 import (
    OAuth2ClientMixin,
    OAuth2TokenMixin,
    create_query_client_func,
    create_save_token_func,
)
from authlib.oauth2.rfc6749 import ClientCredentialsGrant
from authlib.oauth2.rfc9068 import JWTBearerTokenGenerator
from flask import Flask
from joserfc.jwk import KeySet
from sqlalchemy import Column, Integer, create_engine, event
from sqlalchemy.orm import declarative_base, scoped_session, sessionmaker

engine = create_engine(f"sqlite:///{os.environ['DATABASE']}")
session = scoped_session(sessionmaker(engine))
Base = declarative_base()
KEYS = KeySet.generate_key_set("EC", "P-256", count=1)


@event.listens_for(engine, "connect")
def configure_connection(connection, _record):
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=NORMAL")


class Client(Base, OAuth2ClientMixin):
    __tablename__ = "clients"
    id = Column(Integer, primary_key=True)


class Token(Base, OAuth2TokenMixin):
    __tablename__ = "tokens"
    id = Column(Integer, primary_key=True)
    user_id = Column(Integer)


class TokenGenerator(JWTBearerTokenGenerator):
    def get_audiences(self, client, user, scope, request=None):
        return os.environ["RESOURCE"]


class Server(AuthorizationServer):
    def resolve_jwks(self):
        return KEYS


Base.metadata.create_all(engine)
machine_client = Client(client_id="machine", client_secret="secret")
machine_client.set_client_metadata({"grant_types": ["client_credentials"], "scope": "notes:read"})
session.add(machine_client)
session.commit()

app = Flask(__name__)
server = Server(
    app, create_query_client_func(session, Client), create_save_token_func(session, Token)
)
server.register_grant(ClientCredentialsGrant)
server.register_token_generator("default", TokenGenerator("http://127.0.0.1", alg="ES256"))
app.teardown_appcontext(lambda _error: session.remove())


@app.post("/token")
def issue_token():
    return server.create_token_response()
