BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE approvals (
	id TEXT NOT NULL,
	binding TEXT NOT NULL,
	subject TEXT NOT NULL,
	username TEXT,
	actor TEXT,
	client_id TEXT NOT NULL,
	client_name TEXT NOT NULL,
	grant_id TEXT,
	resource TEXT NOT NULL,
	approver_group TEXT,
	method TEXT NOT NULL,
	name TEXT NOT NULL,
	sealed_call TEXT NOT NULL,
	state TEXT NOT NULL,
	step BIGINT NOT NULL,
	approver_id TEXT,
	approver_name TEXT,
	created_at BIGINT NOT NULL,
	decided_at BIGINT,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_approvals PRIMARY KEY (id)
);
INSERT INTO "approvals" VALUES('a_8987efd99386740a0b79311d','38oDGjVVgQZ94BXB3LvE_gLK0KTjiVFVRL_7onbwDqs','u_b20f0e1d20635909e13ed85a','alice',NULL,'https://app.example/client.json','Example App','g_a540083e1fc54c48c0f4cca8','https://notes.example/mcp',NULL,'tools/call','pay','mk_weanwOBmuunv.gAAAAABrORw101iX2HNBwor71M8MoubeM5VJ2uTaebIJPRx6akhLZqgHbsQwRf0ocfj74CDsyAMYwO2jVGwFxECTdYf9hvZvidLckjqP53ZxxRt0AVMog1mPeHAsxIdyNX7tSx9MZ7jsmGIkUhDsR_1eh1XpXloJ_qUkBhtMFe7y4yf01e8lWGWQ0ySAGtWddGI4eNL0mmLD','pending',0,NULL,NULL,1798904885,NULL,1798905785);
CREATE TABLE audit (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	at BIGINT NOT NULL,
	event TEXT NOT NULL,
	actor TEXT NOT NULL,
	address TEXT,
	person_id TEXT,
	client_id TEXT,
	resource TEXT,
	detail TEXT NOT NULL
);
INSERT INTO "audit" VALUES(1,1798904883,'key.created','system',NULL,NULL,NULL,NULL,'{"kid":"c3b3d8f4d2302139"}');
INSERT INTO "audit" VALUES(2,1798904884,'person.added','upstream:acme',NULL,'u_1a1e5b26b422dfd0f801666c',NULL,NULL,'{"issuer":"http://127.0.0.1:10036","tenant":"","subject":"id-alice","username":"acme:alice"}');
INSERT INTO "audit" VALUES(3,1798904884,'person.updated','upstream:acme',NULL,'u_1a1e5b26b422dfd0f801666c',NULL,NULL,'{"changed":{"name":"Alice","email":"alice@acme.example"},"username":"acme:alice"}');
INSERT INTO "audit" VALUES(4,1798904884,'sign_in.succeeded','person:acme:alice','127.0.0.1','u_1a1e5b26b422dfd0f801666c',NULL,NULL,'{"method":"upstream:acme"}');
INSERT INTO "audit" VALUES(5,1798904884,'person.suspended','system',NULL,'u_1a1e5b26b422dfd0f801666c',NULL,NULL,'{"reason":"upstream_removed"}');
INSERT INTO "audit" VALUES(6,1798904884,'person.added','system',NULL,'u_b20f0e1d20635909e13ed85a',NULL,NULL,'{"username":"alice","groups":["editors"],"admin":true}');
INSERT INTO "audit" VALUES(7,1798904884,'person.added','system',NULL,'u_a0c19274a5caad01bca60f3a',NULL,NULL,'{"username":"bob","groups":[],"admin":false}');
INSERT INTO "audit" VALUES(8,1798904884,'person.updated','cli:root',NULL,'u_a0c19274a5caad01bca60f3a',NULL,NULL,'{"username":"bob","changed":{"name":"Bob O''Neill 😀"}}');
INSERT INTO "audit" VALUES(9,1798904884,'client.created','cli:root',NULL,NULL,'c_641aa1fa00b65ccefea33313',NULL,'{"name":"Created App","allowance":{"grants":["client_credentials"],"resources":["https://notes.example/mcp"],"scopes":["notes:read"]}}');
INSERT INTO "audit" VALUES(10,1798904884,'sign_in.succeeded','person:alice','192.0.2.1','u_b20f0e1d20635909e13ed85a',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(11,1798904884,'consent.given','person:alice','192.0.2.1','u_b20f0e1d20635909e13ed85a','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}');
INSERT INTO "audit" VALUES(12,1798904884,'grant.created','client:https://app.example/client.json','127.0.0.1','u_b20f0e1d20635909e13ed85a','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_b6f92cbd855e48f133da6f5c","scope":"notes:read"}');
INSERT INTO "audit" VALUES(13,1798904884,'grant.revoked','client:https://app.example/client.json','127.0.0.1','u_b20f0e1d20635909e13ed85a','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_b6f92cbd855e48f133da6f5c","scope":"notes:read","reason":"revoked_by_client"}');
INSERT INTO "audit" VALUES(14,1798904884,'sign_in.succeeded','person:alice','192.0.2.1','u_b20f0e1d20635909e13ed85a',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(15,1798904884,'consent.given','person:alice','192.0.2.1','u_b20f0e1d20635909e13ed85a','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}');
INSERT INTO "audit" VALUES(16,1798904884,'grant.created','client:https://app.example/client.json','127.0.0.1','u_b20f0e1d20635909e13ed85a','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_a540083e1fc54c48c0f4cca8","scope":"notes:read"}');
INSERT INTO "audit" VALUES(17,1798904885,'sign_in.succeeded','person:bob','192.0.2.1','u_a0c19274a5caad01bca60f3a',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(18,1798904885,'consent.given','person:bob','192.0.2.1','u_a0c19274a5caad01bca60f3a','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}');
INSERT INTO "audit" VALUES(19,1798904885,'grant.created','client:https://app.example/client.json','127.0.0.1','u_a0c19274a5caad01bca60f3a','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_1bb510e57833601961b066b3","scope":"notes:read"}');
INSERT INTO "audit" VALUES(20,1798904885,'factor.added','person:bob','192.0.2.1','u_a0c19274a5caad01bca60f3a',NULL,NULL,'{"kind":"totp"}');
INSERT INTO "audit" VALUES(21,1798904885,'factor.added','person:bob','192.0.2.1','u_a0c19274a5caad01bca60f3a',NULL,NULL,'{"kind":"passkey"}');
INSERT INTO "audit" VALUES(22,1798904885,'sign_in.failed','anonymous','192.0.2.1',NULL,NULL,NULL,'{"method":"password","reason":"wrong"}');
INSERT INTO "audit" VALUES(23,1798904885,'client.created','cli:root',NULL,NULL,'c_ad341e67b67627c42d02911e',NULL,'{"name":"Created App","allowance":{"serves":["https://notes.example/mcp"]}}');
INSERT INTO "audit" VALUES(24,1798904885,'approval.requested','client:c_ad341e67b67627c42d02911e','127.0.0.1','u_b20f0e1d20635909e13ed85a','https://app.example/client.json','https://notes.example/mcp','{"approval_id":"a_8987efd99386740a0b79311d","grant_id":"g_a540083e1fc54c48c0f4cca8","requester":"alice","method":"tools/call","name":"pay","fingerprint":"38oDGjVVgQZ94BXB3LvE_gLK0KTjiVFVRL_7onbwDqs","group":null,"approver":null,"approver_id":null}');
INSERT INTO "audit" VALUES(25,1798904885,'key.rotated','cli:root',NULL,NULL,NULL,NULL,'{"retired":"c3b3d8f4d2302139","kid":"5e79d73e16f94455"}');
INSERT INTO "audit" VALUES(26,1798904885,'person.added','cli:root',NULL,'u_048e2821a48e1f66165fbf85',NULL,NULL,'{"username":"carol","groups":[],"admin":false}');
CREATE TABLE authenticators (
	person_id TEXT NOT NULL,
	secret TEXT NOT NULL,
	last_step BIGINT NOT NULL,
	created_at BIGINT NOT NULL,
	CONSTRAINT pk_authenticators PRIMARY KEY (person_id),
	CONSTRAINT fk_authenticators_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "authenticators" VALUES('u_a0c19274a5caad01bca60f3a','mk_weanwOBmuunv.gAAAAABrORw1bUUHUIzt0m1qfgdTvoaM9txqyaT6nW4WvHYdj3G5DAhJ7qc6qsBXOoFf1iDPzqVyXpFqSxd06YAMFvlcI5QLK8zxJ0hZqv5BDLdTIG7x2YMyeGNij5ZBYZsYkAq-bCxm',59963496,1798904885);
CREATE TABLE clients (
	id TEXT NOT NULL,
	kind TEXT NOT NULL,
	name TEXT NOT NULL,
	mark TEXT NOT NULL,
	approved BOOLEAN NOT NULL,
	blocked BOOLEAN NOT NULL,
	registration TEXT,
	copy TEXT,
	allowance TEXT NOT NULL,
	secrets TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	last_used_at BIGINT,
	expires_at BIGINT,
	CONSTRAINT pk_clients PRIMARY KEY (id)
);
INSERT INTO "clients" VALUES('c_641aa1fa00b65ccefea33313','created','Created App','Q1Psb00RoWMOT5viqtB8',1,0,'{"client_name": "Created App", "grant_types": ["refresh_token"], "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"grants":["client_credentials"],"resources":["https://notes.example/mcp"],"scopes":["notes:read"]}','[{"digest":"On5khwPawIbu2MDltaX-bbENbZRuJhjib-aKjy4HD74"}]',1798904884,NULL,NULL);
INSERT INTO "clients" VALUES('https://app.example/client.json','document','Example App','hWYi32DTdaJZ_7aPTjJ6',0,0,NULL,NULL,'{}','[]',1798904884,1798904884,NULL);
INSERT INTO "clients" VALUES('c_ad341e67b67627c42d02911e','created','Created App','VOgzunWhiN9i_bF_35VX',1,0,'{"client_name": "Created App", "grant_types": ["refresh_token"], "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"serves":["https://notes.example/mcp"]}','[{"digest":"XIGD1DN2ziCmxutVi8CdAlOOB_VNdcAnFrOoHtYbsNU"}]',1798904885,NULL,NULL);
CREATE TABLE consents (
	person_id TEXT NOT NULL,
	context TEXT NOT NULL,
	client_id TEXT NOT NULL,
	resource TEXT NOT NULL,
	scopes TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_consents PRIMARY KEY (person_id, context)
);
INSERT INTO "consents" VALUES('u_b20f0e1d20635909e13ed85a','pGyCZpWOCM4O-M1eDIEeWlBtlAZsk3yP6RcnfhvsqWY','https://app.example/client.json','https://notes.example/mcp','["notes:read"]',1830440884);
INSERT INTO "consents" VALUES('u_a0c19274a5caad01bca60f3a','pGyCZpWOCM4O-M1eDIEeWlBtlAZsk3yP6RcnfhvsqWY','https://app.example/client.json','https://notes.example/mcp','["notes:read"]',1830440885);
CREATE TABLE counters (
	name TEXT NOT NULL,
	value BIGINT NOT NULL,
	CONSTRAINT pk_counters PRIMARY KEY (name)
);
INSERT INTO "counters" VALUES('revocations',2);
INSERT INTO "counters" VALUES('changes',2);
CREATE TABLE grants (
	id TEXT NOT NULL,
	person_id TEXT NOT NULL,
	client_id TEXT NOT NULL,
	resource TEXT NOT NULL,
	scopes TEXT NOT NULL,
	terms TEXT NOT NULL,
	code_hash TEXT,
	auth_method TEXT,
	dpop_key TEXT,
	bound_from BIGINT,
	generation BIGINT NOT NULL,
	secret_hash TEXT,
	rotations TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	last_used_at BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_grants PRIMARY KEY (id)
);
INSERT INTO "grants" VALUES('g_a540083e1fc54c48c0f4cca8','u_b20f0e1d20635909e13ed85a','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"vSUfS3POhVAllDQHk57MgAsResKbBTQLE4UCYPChRNE","auth_time":1798904884}','n_HEKP_FdqpFMi9STvGv8OIAJxcHiEitYvR2nWTA10M','none',NULL,NULL,2,'IleP8r047ORe_jQm9eDhroMciG7QDXpyQZtUuOt6M28','[[1798904885.0049944,"Rl1uKFWSu16Gh7EnBZDFXA"]]',1798904884,1798904885,1801496885);
INSERT INTO "grants" VALUES('g_1bb510e57833601961b066b3','u_a0c19274a5caad01bca60f3a','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"DZN-EJ_P93XGyPL9knQyUuNEJhsWwFuxD5IUDHzPGls","auth_time":1798904885}','wMCyi07sOrYCSDBgye1hWJcrYGDAw9Cg2NEWFYHJ8pU','none',NULL,NULL,1,'wm0oet16Mv5lBtRTKj28RwYZLqBWGzccT8SkZQQFLk0','[]',1798904885,1798904885,1801496885);
CREATE TABLE installation (
	id BIGINT NOT NULL,
	issuer TEXT NOT NULL,
	master_id TEXT NOT NULL,
	root_secret TEXT NOT NULL,
	longest_ttl BIGINT NOT NULL,
	CONSTRAINT pk_installation PRIMARY KEY (id)
);
INSERT INTO "installation" VALUES(1,'https://auth.example','mk_weanwOBmuunv','mk_weanwOBmuunv.gAAAAABrORwzHvRMiX1VUkGgHzFUVFLsFoDhzMCA-lIqNPi8Civ0JLWk-6cMpT_fmDZC7G57cJ_lmYmbbOTKnuWIK2UOUnBoG4i0uB0aoOIbhnCVdg4YhrXd20oMuETRsCEjqH7vy_tM',900);
CREATE TABLE outsiders (
	person_id TEXT NOT NULL,
	issuer TEXT NOT NULL,
	tenant TEXT NOT NULL,
	subject TEXT NOT NULL,
	facts TEXT NOT NULL,
	given_groups TEXT NOT NULL,
	given_admin BOOLEAN NOT NULL,
	rules TEXT,
	credential TEXT,
	client_id TEXT,
	vouched_at BIGINT NOT NULL,
	asserted_at BIGINT NOT NULL,
	turn TEXT,
	turn_ends BIGINT NOT NULL,
	CONSTRAINT pk_outsiders PRIMARY KEY (person_id),
	CONSTRAINT uq_outsiders_issuer_tenant_subject UNIQUE (issuer, tenant, subject),
	CONSTRAINT fk_outsiders_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "outsiders" VALUES('u_1a1e5b26b422dfd0f801666c','http://127.0.0.1:10036','','id-alice','{"sub":"id-alice","handle":"alice@acme.example","name":"Alice","emails":["alice@acme.example"],"domains":["acme.example"],"groups_claim":"groups"}','[]',0,NULL,'mk_weanwOBmuunv.gAAAAABrORw0Dot5Y5kfciHiwFE5ttmDT7GlG2xBwka9qiEW38adqTv8p5CMnax6UijuzyNqgYmMRf0NUk6WfuR2awo2pxsU5llA839Vxxzv_Hy8CKgaQeBkHQnk4zgkS2zSii4CbLkwAzIWP16be7Oj_mvMvnfAXQ==','authz',1798904884,0,NULL,0);
CREATE TABLE passkeys (
	id TEXT NOT NULL,
	person_id TEXT NOT NULL,
	name TEXT NOT NULL,
	public_key TEXT NOT NULL,
	sign_count BIGINT NOT NULL,
	transports TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	last_used_at BIGINT,
	CONSTRAINT pk_passkeys PRIMARY KEY (id),
	CONSTRAINT fk_passkeys_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "passkeys" VALUES('YwFgtZV6ooh4gPpl7Yek2g','u_a0c19274a5caad01bca60f3a','Laptop','pQECAyYgASFYIHdJZaM9jp1nuE7Z2X6r0uaKwITuP+7WN4ofZxDwPJ4xIlggXESPnJhna2AngY+03XZz++KNv8YjcJ2WGHG/d4BEVFo=',0,'[]',1798904885,NULL);
CREATE TABLE passwords (
	person_id TEXT NOT NULL,
	hash TEXT NOT NULL,
	CONSTRAINT pk_passwords PRIMARY KEY (person_id),
	CONSTRAINT fk_passwords_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "passwords" VALUES('u_b20f0e1d20635909e13ed85a','$argon2id$v=19$m=19456,t=2,p=1$ontvqzKKtnxWC42iA+mmpQ$RcQqNmdgH+6avhamy567isSOLq+gOgsw6MsCXoK9WNo');
INSERT INTO "passwords" VALUES('u_a0c19274a5caad01bca60f3a','$argon2id$v=19$m=19456,t=2,p=1$ontvqzKKtnxWC42iA+mmpQ$RcQqNmdgH+6avhamy567isSOLq+gOgsw6MsCXoK9WNo');
CREATE TABLE people (
	id TEXT NOT NULL,
	username TEXT NOT NULL,
	source TEXT NOT NULL,
	name TEXT,
	email TEXT,
	groups TEXT NOT NULL,
	admin BOOLEAN NOT NULL,
	disabled BOOLEAN NOT NULL,
	mark TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	signed_in_at BIGINT,
	CONSTRAINT pk_people PRIMARY KEY (id),
	CONSTRAINT uq_people_username UNIQUE (username)
);
INSERT INTO "people" VALUES('u_1a1e5b26b422dfd0f801666c','acme:alice','acme','Alice','alice@acme.example','[]',0,0,'aiJffH5E-0kTDDx70LCs',1798904884,1798904884);
INSERT INTO "people" VALUES('u_b20f0e1d20635909e13ed85a','alice','local',NULL,NULL,'["editors"]',1,0,'T6TdOvdYdlgq-SqDMULf',1798904884,1798904884);
INSERT INTO "people" VALUES('u_a0c19274a5caad01bca60f3a','bob','local','Bob O''Neill 😀',NULL,'[]',0,0,'muO2OO6ccqjqqCnwa06m',1798904884,1798904885);
INSERT INTO "people" VALUES('u_048e2821a48e1f66165fbf85','carol','local',NULL,NULL,'[]',0,0,'qV4QonVzIRjetn4tihcG',1798904885,NULL);
CREATE TABLE recovery_codes (
	person_id TEXT NOT NULL,
	digest TEXT NOT NULL,
	CONSTRAINT pk_recovery_codes PRIMARY KEY (person_id, digest),
	CONSTRAINT fk_recovery_codes_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','NitxTLN6piCJ-SEJgKnkWZfHl_b13Irh6CeCFGp2gtM');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','A68p1sLTxfwSeEY_7O0RZBdpJNUeTnKvA7cvq7TgkSQ');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','rL-WqeNojzlFoxGEPve21pmBV5B4HO0QVBPgUyiv-mQ');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','DhcBV4PL8AQ8CSN-T-RaiYOQxyOUZ7NOM6ZStzolqDY');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','TJaGfRmpKqfnCpi3ERsiK_WrBwanZqwjmFNl1ewtHfI');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','PiRaV1LEX4o0CB7hWRn0U3hWDdKmuVDQjNRHxIJ_OHo');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','TDjpmUy3WtL23aBJ8s_a08CxUrRjBvPQqgAHiFi4HNk');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','UeWq06eatb8Bj6zD1pF-sGT7gAfj6izkFKCMqqbnoy0');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','XBqo0_HfUxhG4ROgVx05mUHR-1IjRd8kfECqjqnz-E4');
INSERT INTO "recovery_codes" VALUES('u_a0c19274a5caad01bca60f3a','afWpRKU1U0mslyydk6qpq7bMpvnDyLW7L4QO8IrIs5o');
CREATE TABLE replicas (
	host TEXT NOT NULL,
	pid BIGINT NOT NULL,
	key_file TEXT,
	master_ids TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_replicas PRIMARY KEY (host, pid)
);
INSERT INTO "replicas" VALUES('authz-1',1,NULL,'[]',1);
CREATE TABLE revocations (
	seq BIGINT NOT NULL,
	tag TEXT NOT NULL,
	mark TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_revocations PRIMARY KEY (seq)
);
INSERT INTO "revocations" VALUES(1,'c58d2bb4366452f1','e6akBS4HbS9R6aB0gWAp',1798906084);
INSERT INTO "revocations" VALUES(2,'e7c5e6af8cb35b15','wg70Ms9Ljf0Klin2uEh8',1798906084);
CREATE TABLE sessions (
	digest TEXT NOT NULL,
	person_id TEXT NOT NULL,
	method TEXT NOT NULL,
	purpose TEXT NOT NULL,
	address TEXT,
	auth_time BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_sessions PRIMARY KEY (digest),
	CONSTRAINT fk_sessions_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "sessions" VALUES('pQQ7CFwAfXZ4f7Bg0ObJPqf0HoHpVr-s4g2cxRrusSk','u_b20f0e1d20635909e13ed85a','password','Gg6r-MVZ1_kOrXqVJQjuHHoT1tYWdVkUT8RSNY2TY2U','192.0.2.1',1798904884,1798948084);
INSERT INTO "sessions" VALUES('T6Z7j4CUHC01UjyslshjGFEPNJj2zk8HkPn-RdHuWas','u_b20f0e1d20635909e13ed85a','password','8p0goxgTizgVUcpgRyebIrcPEN86-AmIc8-oujH-_vY','192.0.2.1',1798904884,1798948084);
INSERT INTO "sessions" VALUES('dZUgqcETDtyKs2snlwvRaC_0zzHMZJT13csDZvabAv4','u_a0c19274a5caad01bca60f3a','totp','WatF5lqdpOGdF44bV_wM6__e4I4pasbMUBHhqAZ6EcY','192.0.2.1',1798904885,1798948085);
CREATE TABLE signing_keys (
	kid TEXT NOT NULL,
	algorithm TEXT NOT NULL,
	state TEXT NOT NULL,
	public_jwk TEXT NOT NULL,
	private_key TEXT,
	created_at BIGINT NOT NULL,
	activated_at BIGINT,
	expires_at BIGINT,
	CONSTRAINT pk_signing_keys PRIMARY KEY (kid)
);
INSERT INTO "signing_keys" VALUES('c3b3d8f4d2302139','ES256','retired','{"crv":"P-256","x":"jWL1FFBexDCKoPa01x6gAvHqS9jnHyV-ZxoRvqtek0E","y":"xx5nXWM9oWSEMZppfm-blb6kXkQZRRHnBJ0pI5W825s","kty":"EC","kid":"c3b3d8f4d2302139","alg":"ES256","use":"sig"}',NULL,1798904883,1798904883,1798906085);
INSERT INTO "signing_keys" VALUES('5e79d73e16f94455','ES256','active','{"crv":"P-256","x":"LfkghwoDffeaNIDxgvAaocTkzM3GKZPyoizYfOrRsmc","y":"NbohD-5M151qOYCkh0rAoG7qpBWaz_DeSQF6-Ph-tU0","kty":"EC","kid":"5e79d73e16f94455","alg":"ES256","use":"sig"}','mk_weanwOBmuunv.gAAAAABrORwzXCEWXxm5Zd6VVNHzjHOj8CeK1KVLIw-xLYf5gYwvJvL7SPigYosJl7ympvN64PuSREdvs0I87lGY1acsf7IGHvQy_3W9jNSwHvFjC6y1fyKS2DxxXv7-_pzR-HTC2S03lGBQk1nWaYQI-OEgVSU7RXTBxdi_RU9IgP3o5r1uwtg9XByfwuPiswu8m5Y6HnLRDKWv7pagTqvWtRF9ara0GCkEG8xjet6XV-EKBzPoidjdmhhYiun9f2GOY1zEDlz2tWJhx202YLu22YrdC1EtFoD-9doPYPAG_ifHwx6K7JBTDxa1IJr09JTq5ttRp-5v4YFvgBKeifrMJKiXaV112C7eodZgb9tFjT1Ap0vrK-O9EecbBusZK94uqXzysgxTz2VG3n5jmXEvB8xcKz_Diw==',1798904883,1798904885,NULL);
INSERT INTO "signing_keys" VALUES('a21584d1a2f48da0','ES256','next','{"crv":"P-256","x":"73qAKRT1ckpPr1ZI_mo6kIE1ukyThVGIV7XETKua4Lk","y":"46oJYfylS9hUygbwUOxqfG1FyItrqtMTCkKQH52F6ow","kty":"EC","kid":"a21584d1a2f48da0","alg":"ES256","use":"sig"}','mk_weanwOBmuunv.gAAAAABrORw1FRrMJk1SLRq8Scfpg9JG-2xIZQ4cB3rQgg_h-_klnLJtjTkEBUxv3630XGSodqy2_Qeq5IirmieIyURmFEYw3mpTgoGiq5iR_2En17mjo3MyZzVTOyJCuALOchyF3oOr2-WLyzHa05PoslesedBk9SQuKbRnDM9J7oFmy20eOlVZ7-gpN_xZQwDWqprKo9awBLcGwMX_2LmHvVw_2310QLjIvSEFZJ_1EDolm6APGVso1LCeoLili-FNOjF-nnDYDOnwZoX9P8a17Tq5sW_ykI29fI0Lt9RRnVmft7u3PdHoCWXcxikIJhNGZAbSs8I_vE0fJXvYSBrIVE9QjmB41K-HeNA2wech3FXOJi_pb6hnL_w3j_0FIiYu4cxycAjbIMpSn7m12miPvYmauN_1hw==',1798904885,NULL,NULL);
CREATE TABLE throttles (
	"key" TEXT NOT NULL,
	attempts BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_throttles PRIMARY KEY ("key")
);
INSERT INTO "throttles" VALUES('bl6ug4TZkjhJAGe645Uo25mvLRCaI3So3eCyTqJQo-k',1,1798904944);
INSERT INTO "throttles" VALUES('oPHeySTkmXHNDuodgxGZY1ivu41vd7VBGe9B7m5oj8c',1,1798905185);
INSERT INTO "throttles" VALUES('kd-hDFRwmPBPVSGm_N9xYuvOQ1abhSeYzAvjUKJOLEY',1,1798905185);
INSERT INTO "throttles" VALUES('-MSiGAftKAxS5ybSqn0IT2HWaoT2ES4mJV_Q_YD3AK0',1,1798908485);
CREATE TABLE tickets (
	id TEXT NOT NULL,
	kind TEXT NOT NULL,
	person_id TEXT,
	payload TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_tickets PRIMARY KEY (id)
);
INSERT INTO "tickets" VALUES('HS0UbcRRxMnjHf9mt5_uNPpLmGlCIrYme1o0Jjl_r7Y','upstream_trip',NULL,'{"destination":"/account","afresh":false,"began_at":1798904884}',1798906684);
INSERT INTO "tickets" VALUES('HS0UbcRRxMnjHf9mt5_uNPpLmGlCIrYme1o0Jjl_r7Y.used','upstream_trip_used',NULL,'{}',1798906684);
INSERT INTO "tickets" VALUES('8cST3TYlNL6Ip1OaoyPLRBPKljfXcmGzsE4X8i7EGd8','known_browser','u_b20f0e1d20635909e13ed85a','{}',1814456884);
INSERT INTO "tickets" VALUES('jbHsQWL7Q1m56FiTx82bo8QJkz_oKROtSqVUhQvJvS4','known_browser','u_b20f0e1d20635909e13ed85a','{}',1814456884);
INSERT INTO "tickets" VALUES('Aq58AQvUe0Lr2bi-gNVlIuoLZwl3rXhY-jmjGDUNCGg','known_browser','u_a0c19274a5caad01bca60f3a','{}',1814456885);
INSERT INTO "tickets" VALUES('n_1fsH7Mpfnu6FHhVkHNWvkZGDuGvZIIh-Tnlg5LU5w','challenge',NULL,'{}',1798906745);
INSERT INTO "tickets" VALUES('YYSmXEGr4GVr5uVPWQYOsrPJmRriuYrUeJTy0ZFYgYk','set_up','u_048e2821a48e1f66165fbf85','{}',1798991285);
CREATE INDEX ix_approvals_expires_at ON approvals (expires_at);
CREATE INDEX ix_approvals_subject ON approvals (subject);
CREATE INDEX ix_approvals_approver_group ON approvals (approver_group);
CREATE INDEX ix_people_admin ON people (admin);
CREATE INDEX ix_audit_event_id ON audit (event, id);
CREATE INDEX ix_audit_client_id_id ON audit (client_id, id);
CREATE INDEX ix_audit_at ON audit (at);
CREATE INDEX ix_audit_person_id_id ON audit (person_id, id);
CREATE INDEX ix_consents_expires_at ON consents (expires_at);
CREATE INDEX ix_consents_client_id ON consents (client_id);
CREATE INDEX ix_grants_client_id_created_at_id ON grants (client_id, created_at, id);
CREATE INDEX ix_grants_expires_at ON grants (expires_at);
CREATE INDEX ix_grants_person_id_created_at_id ON grants (person_id, created_at, id);
CREATE INDEX ix_grants_created_at_id ON grants (created_at, id);
CREATE INDEX ix_clients_created_at_id ON clients (created_at, id);
CREATE INDEX ix_clients_expires_at ON clients (expires_at);
CREATE INDEX ix_clients_kind_created_at_id ON clients (kind, created_at, id);
CREATE INDEX ix_revocations_expires_at ON revocations (expires_at);
CREATE INDEX ix_revocations_mark ON revocations (mark);
CREATE INDEX ix_throttles_expires_at ON throttles (expires_at);
CREATE INDEX ix_tickets_expires_at ON tickets (expires_at);
CREATE INDEX ix_tickets_person_id ON tickets (person_id);
CREATE INDEX ix_passkeys_person_id ON passkeys (person_id);
CREATE INDEX ix_outsiders_rules ON outsiders (rules);
CREATE INDEX ix_sessions_expires_at ON sessions (expires_at);
CREATE INDEX ix_sessions_person_id ON sessions (person_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('audit',26);
COMMIT;
