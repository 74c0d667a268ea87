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
INSERT INTO "approvals" VALUES('a_185159579d2f4ae0ca8e2637','jfwchi03hph6YufvzmRNoOWbsJDRoIqiJ_N7xgyvjv8','u_8de57dac5865dd8bbcc23cc2','alice',NULL,'https://app.example/client.json','Example App','g_6b40abe1925dd877ebe56c3e','https://notes.example/mcp',NULL,'tools/call','pay','mk_Z9-pWBpR8NdV.gAAAAABrQKvi6r68XHeGKsoQ2Iowwswuv7r8tdEzpyrQAourBfV4X6IKG-9khwNSstKCzAqbQVmkg8QzuJhaCYVDDphWaN-bQV9UyAzWnQJQ_lq1T3SNgFqmznMqSNhPDHasRzINm8jNimrlcVkjmsD6IaxH0nhj0quZFICSBBNfveU6rulJskrLF0l3wdj_FX9xbKiTmoFqnW6etnqKxPwJrAFOBV-S0afqMEHJSar8QRxVUxxr2pQcj0rgbk16XcU9qxGuFGBbGMfXDa7liUDq8H3YmhXQzQ==','approved',0,'u_8de57dac5865dd8bbcc23cc2','alice',1799400418,1799400419,1799400719);
INSERT INTO "approvals" VALUES('a_b7ea5b1cf96f4527bfe5fd41','NW0Z_ZQ4zDz_PgYrxmqluQi9m3vClcYnL0JrxPnGMHQ','u_8de57dac5865dd8bbcc23cc2','alice',NULL,'https://app.example/client.json','Example App','g_6b40abe1925dd877ebe56c3e','https://notes.example/mcp',NULL,'tools/call','pay','mk_Z9-pWBpR8NdV.gAAAAABrQKvilFpqCEbnecyC36WKOd_Yjs_t0X_6YZj25cm1D2OOdpee2UK3NmyNq9ITb2rsUrtWr4E0YPc3uYIrP8D54QSp5_-wuQPIjcMq8TzgDSoqNrvcBdqfv7CdM_ozbC2F8ErHqxFS8T3_ooYKDNrkIt1ECq_WMUTJ2iT-4JkKQjX2XEvzB2v1113-qrh7Jzn8fkv7KwxfLZC5eEZTgqeu7y-LfZl7730L--59I50gcA8s3Gg96qbzrdo2QOShN1aJx05Ivoo2M0HQNrlR6vczolOpEw==','pending',0,NULL,NULL,1799400418,NULL,1799401318);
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
INSERT INTO "audit" VALUES(1,1799400417,'key.created','system',NULL,NULL,NULL,NULL,'{"kid":"a4caf0ddd422fe43"}');
INSERT INTO "audit" VALUES(2,1799400417,'person.added','system',NULL,'u_8de57dac5865dd8bbcc23cc2',NULL,NULL,'{"username":"alice","groups":["editors"],"admin":true}');
INSERT INTO "audit" VALUES(3,1799400417,'person.added','system',NULL,'u_10bd6cd4ffddba9d50e3125b',NULL,NULL,'{"username":"bob","groups":["editors"],"admin":false}');
INSERT INTO "audit" VALUES(4,1799400417,'person.added','system',NULL,'u_21c1eb39496bc449b3e9f988',NULL,NULL,'{"username":"dave","groups":["editors"],"admin":false}');
INSERT INTO "audit" VALUES(5,1799400417,'person.added','system',NULL,'u_25841047919fd1564375f939',NULL,NULL,'{"username":"erin","groups":["editors"],"admin":false}');
INSERT INTO "audit" VALUES(6,1799400417,'person.updated','cli:root',NULL,'u_10bd6cd4ffddba9d50e3125b',NULL,NULL,'{"username":"bob","changed":{"name":"Bob"}}');
INSERT INTO "audit" VALUES(7,1799400417,'sign_in.succeeded','person:alice','192.0.2.1','u_8de57dac5865dd8bbcc23cc2',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(8,1799400417,'consent.given','person:alice','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}');
INSERT INTO "audit" VALUES(9,1799400417,'grant.created','client:https://app.example/client.json','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b40abe1925dd877ebe56c3e","scope":"notes:read"}');
INSERT INTO "audit" VALUES(10,1799400417,'grant.created','client:https://app.example/client.json','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b40abe1978809ab61165140","scope":"notes:read"}');
INSERT INTO "audit" VALUES(11,1799400417,'grant.created','client:https://app.example/client.json','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b40abe19898f514cae7c41e","scope":"notes:read"}');
INSERT INTO "audit" VALUES(12,1799400417,'token.revoked','client:https://app.example/client.json','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"jti":"ac05424e83227019e930692b"}');
INSERT INTO "audit" VALUES(13,1799400417,'grant.revoked','client:https://app.example/client.json','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b40abe19898f514cae7c41e","scope":"notes:read","reason":"revoked_by_client"}');
INSERT INTO "audit" VALUES(14,1799400417,'sign_in.succeeded','person:dave','192.0.2.1','u_21c1eb39496bc449b3e9f988',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(15,1799400417,'consent.given','person:dave','192.0.2.1','u_21c1eb39496bc449b3e9f988','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}');
INSERT INTO "audit" VALUES(16,1799400417,'grant.created','client:https://app.example/client.json','192.0.2.1','u_21c1eb39496bc449b3e9f988','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b40abe1ab7ed6eba847fc0c","scope":"notes:read"}');
INSERT INTO "audit" VALUES(17,1799400417,'access.revoked','cli:root',NULL,'u_21c1eb39496bc449b3e9f988',NULL,NULL,'{"grants":1,"reason":"person_disabled"}');
INSERT INTO "audit" VALUES(18,1799400417,'person.disabled','cli:root',NULL,'u_21c1eb39496bc449b3e9f988',NULL,NULL,'{"username":"dave"}');
INSERT INTO "audit" VALUES(19,1799400417,'person.added','upstream:acme',NULL,'u_9bbbeaf09b8086697cbe93e6',NULL,NULL,'{"issuer":"http://127.0.0.1:10007","tenant":"","subject":"id-alice","username":"acme:alice"}');
INSERT INTO "audit" VALUES(20,1799400417,'person.updated','upstream:acme',NULL,'u_9bbbeaf09b8086697cbe93e6',NULL,NULL,'{"changed":{"groups":["editors"],"name":"Alice","email":"alice@acme.example"},"username":"acme:alice"}');
INSERT INTO "audit" VALUES(21,1799400417,'sign_in.succeeded','person:acme:alice','192.0.2.1','u_9bbbeaf09b8086697cbe93e6',NULL,NULL,'{"method":"upstream:acme"}');
INSERT INTO "audit" VALUES(22,1799400417,'consent.given','person:acme:alice','192.0.2.1','u_9bbbeaf09b8086697cbe93e6','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}');
INSERT INTO "audit" VALUES(23,1799400417,'grant.created','client:https://app.example/client.json','192.0.2.1','u_9bbbeaf09b8086697cbe93e6','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b40abe1dbcf11c8671b4655","scope":"notes:read"}');
INSERT INTO "audit" VALUES(24,1799400417,'client.created','cli:root',NULL,NULL,'c_ca3beece3c6aedcfdecb383e',NULL,'{"name":"Created App","allowance":{"grants":["client_credentials"],"resources":["https://notes.example/mcp"],"scopes":["notes:read"]}}');
INSERT INTO "audit" VALUES(25,1799400417,'client.created','cli:root',NULL,NULL,'c_dd5d8a82815f66d44a2ab042',NULL,'{"name":"Created App","allowance":{"grants":["client_credentials"],"resources":["https://notes.example/mcp"],"scopes":["notes:read"]}}');
INSERT INTO "audit" VALUES(26,1799400417,'consent.given','person:alice','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}');
INSERT INTO "audit" VALUES(27,1799400417,'grant.created','client:https://app.example/client.json','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b40abe1ebac73069f499a5f","scope":"notes:read"}');
INSERT INTO "audit" VALUES(28,1799400417,'sign_in.succeeded','person:bob','192.0.2.1','u_10bd6cd4ffddba9d50e3125b',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(29,1799400418,'factor.added','person:bob','192.0.2.1','u_10bd6cd4ffddba9d50e3125b',NULL,NULL,'{"kind":"totp"}');
INSERT INTO "audit" VALUES(30,1799400418,'sign_in.succeeded','person:erin','192.0.2.1','u_25841047919fd1564375f939',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(31,1799400418,'factor.added','person:erin','192.0.2.1','u_25841047919fd1564375f939',NULL,NULL,'{"kind":"passkey"}');
INSERT INTO "audit" VALUES(32,1799400418,'person.added','cli:root',NULL,'u_b3327fad4d54533344b6a71f',NULL,NULL,'{"username":"carol","groups":[],"admin":false}');
INSERT INTO "audit" VALUES(33,1799400418,'client.created','cli:root',NULL,NULL,'c_d0cf675574aac3a5c9b3e7e1',NULL,'{"name":"Created App","allowance":{"serves":["https://notes.example/mcp"]}}');
INSERT INTO "audit" VALUES(34,1799400418,'approval.requested','client:c_d0cf675574aac3a5c9b3e7e1','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"approval_id":"a_185159579d2f4ae0ca8e2637","grant_id":"g_6b40abe1925dd877ebe56c3e","requester":"alice","method":"tools/call","name":"pay","fingerprint":"jfwchi03hph6YufvzmRNoOWbsJDRoIqiJ_N7xgyvjv8","group":null,"approver":null,"approver_id":null}');
INSERT INTO "audit" VALUES(35,1799400418,'approval.requested','client:c_d0cf675574aac3a5c9b3e7e1','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"approval_id":"a_b7ea5b1cf96f4527bfe5fd41","grant_id":"g_6b40abe1925dd877ebe56c3e","requester":"alice","method":"tools/call","name":"pay","fingerprint":"NW0Z_ZQ4zDz_PgYrxmqluQi9m3vClcYnL0JrxPnGMHQ","group":null,"approver":null,"approver_id":null}');
INSERT INTO "audit" VALUES(36,1799400419,'sign_in.succeeded','person:alice','192.0.2.1','u_8de57dac5865dd8bbcc23cc2',NULL,NULL,'{"method":"password"}');
INSERT INTO "audit" VALUES(37,1799400419,'approval.approved','person:alice','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"approval_id":"a_185159579d2f4ae0ca8e2637","grant_id":"g_6b40abe1925dd877ebe56c3e","requester":"alice","method":"tools/call","name":"pay","fingerprint":"jfwchi03hph6YufvzmRNoOWbsJDRoIqiJ_N7xgyvjv8","group":null,"approver":"alice","approver_id":"u_8de57dac5865dd8bbcc23cc2"}');
INSERT INTO "audit" VALUES(38,1799400419,'consent.given','person:alice','192.0.2.1','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','{"scope":"openid notes:read"}');
CREATE TABLE authenticators (
	person_id TEXT NOT NULL,
	secret TEXT NOT NULL,
	last_step BIGINT NOT NULL,
	created_at BIGINT NOT NULL,
	CONSTRAINT pk_authenticators PRIMARY KEY (person_id),
	CONSTRAINT fk_authenticators_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "authenticators" VALUES('u_10bd6cd4ffddba9d50e3125b','mk_Z9-pWBpR8NdV.gAAAAABrQKviStYhcYEQfSAkEcKARRLr4lLGk81xlNiuZGDZTFJEFrF94Z-SP83v_FxDiJL5r9QunX7SMoapiSAORMS7c-epbZWqrT1LRMiRmlTt6Beg6zj0enwxI-B79bFnjM5COOKN',59980013,1799400418);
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
INSERT INTO "clients" VALUES('https://app.example/client.json','document','Example App','F8tH_Kv2a6CZTUmVmYyy',0,0,NULL,NULL,'{}','[]',1799400417,1799400417,NULL);
INSERT INTO "clients" VALUES('c_ca3beece3c6aedcfdecb383e','created','Created App','yUT0A3wABvvEFW2olPjd',1,0,'{"client_name": "Created App", "grant_types": ["refresh_token"], "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"grants":["client_credentials"],"resources":["https://notes.example/mcp"],"scopes":["notes:read"]}','[{"digest":"U48QE0Tl58V0cSSrAjMgJKRPuajI-iMdMgDaBHkFYpM"}]',1799400417,1799400417,NULL);
INSERT INTO "clients" VALUES('c_dd5d8a82815f66d44a2ab042','created','Created App','KJvNXGtKHBoQeTFEaPFX',1,0,'{"client_name": "Created App", "grant_types": ["refresh_token"], "token_endpoint_auth_methods_supported": ["private_key_jwt"], "jwks": {"keys": [{"kty": "EC", "crv": "P-256", "x": "-UnDsLMLi6kJmdrXnwaIEdIDdB7Uq1nDljlgg1x0cLk", "y": "QEXmPHMpbJaeFb8e46N4EIpjTpecbXg51xY43bXAJhE"}]}}',NULL,'{"grants":["client_credentials"],"resources":["https://notes.example/mcp"],"scopes":["notes:read"]}','[]',1799400417,1799400417,NULL);
INSERT INTO "clients" VALUES('c_d0cf675574aac3a5c9b3e7e1','created','Created App','vaaNQEGrhdXkByoJQY1y',1,0,'{"client_name": "Created App", "grant_types": ["refresh_token"], "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"serves":["https://notes.example/mcp"]}','[{"digest":"jZRsB6WShQxzi-Ig2oMAw7vQfOBY_DS0G5D4pVhsafo"}]',1799400418,NULL,NULL);
CREATE TABLE consents (
	person_id TEXT NOT NULL,
	context TEXT NOT NULL,
	client_id TEXT NOT NULL,
	resource TEXT NOT NULL,
	scopes TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_consents PRIMARY KEY (person_id, context)
);
INSERT INTO "consents" VALUES('u_9bbbeaf09b8086697cbe93e6','pGyCZpWOCM4O-M1eDIEeWlBtlAZsk3yP6RcnfhvsqWY','https://app.example/client.json','https://notes.example/mcp','["notes:read"]',1830936417);
INSERT INTO "consents" VALUES('u_8de57dac5865dd8bbcc23cc2','pGyCZpWOCM4O-M1eDIEeWlBtlAZsk3yP6RcnfhvsqWY','https://app.example/client.json','https://notes.example/mcp','["notes:read","openid openid"]',1830936419);
CREATE TABLE counters (
	name TEXT NOT NULL,
	value BIGINT NOT NULL,
	CONSTRAINT pk_counters PRIMARY KEY (name)
);
INSERT INTO "counters" VALUES('revocations',4);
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
INSERT INTO "grants" VALUES('g_6b40abe1925dd877ebe56c3e','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"DBIZbzepC8-1rzqEtixDEB3IPEo1y4qcjxznZ7J3mpE","auth_time":1799400417}','Teflj1niyi_jMbt5KBffyW-HRMd0xVpgeltE8mzBj94','none',NULL,NULL,2,'D87WX5QjQOMq22c2NvefJAaH_BYWe2uo01bcQpYzloA','[[1799400417.5893767,"Ghf1T-DUIufKJjOuFqKWWA"]]',1799400417,1799400417,1801992417);
INSERT INTO "grants" VALUES('g_6b40abe1978809ab61165140','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"DBIZbzepC8-1rzqEtixDEB3IPEo1y4qcjxznZ7J3mpE","auth_time":1799400417}','l-aznj2O1Gi6fEXeMR_ltzvuOfriFth-MMrWo-jHV7s','none',NULL,NULL,1,'4W8PXV1czNhILo8rIGi27dFdlZdWNe4vl6X6gZnWQ2I','[]',1799400417,1799400417,1801992417);
INSERT INTO "grants" VALUES('g_6b40abe1dbcf11c8671b4655','u_9bbbeaf09b8086697cbe93e6','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"DBIZbzepC8-1rzqEtixDEB3IPEo1y4qcjxznZ7J3mpE","auth_time":1799400417}','ACY1kAGtPu2tKuGk8z4vvSOrZpeJ7feyKgSGzXxV16g','none',NULL,NULL,1,'OmWCII1qo01obqyHp_Wfb_wDyteV-tX4MVX8VeT9jrM','[]',1799400417,1799400417,1801992417);
INSERT INTO "grants" VALUES('g_6b40abe1ebac73069f499a5f','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"DBIZbzepC8-1rzqEtixDEB3IPEo1y4qcjxznZ7J3mpE","auth_time":1799400417}','3RNTi_XdYmLQVj19B5yXNoYkKAv4s3d59GTMyhtmlxE','none','tn6tnogz58ypcSPjiekovo2Yv1MzZ2IsvqCK9R-Qrlk',1,1,'BcetFuuCSqOFfHvITmL35Q0gKoHwRWYS6kNmViyxyyg','[]',1799400417,1799400417,1801992417);
INSERT INTO "grants" VALUES('g_6b40abe37cec292b2c4c8f2e','u_8de57dac5865dd8bbcc23cc2','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"DBIZbzepC8-1rzqEtixDEB3IPEo1y4qcjxznZ7J3mpE","auth_time":1799400417,"identity":["openid"],"nonce":"nonce"}','EvpH7zogtPUTcvQ6hctTyDhUFkbXk1xecFvmciFV0LM',NULL,NULL,NULL,0,NULL,'[]',1799400419,1799400419,1799400479);
CREATE TABLE installation (
	id BIGINT NOT NULL,
	issuer TEXT NOT NULL,
	master_id TEXT NOT NULL,
	root_secret TEXT NOT NULL,
	longest_ttl BIGINT NOT NULL,
	CONSTRAINT pk_installation PRIMARY KEY (id)
);
INSERT INTO "installation" VALUES(1,'https://auth.example','mk_Z9-pWBpR8NdV','mk_Z9-pWBpR8NdV.gAAAAABrQKvhGecJHpvz5RV7Drymtu45lv6dvo8ZaDTmLCl1AFI210sDr0NkehUfObUEF3InALnukzjIpSN_eTxtXl7gnyaDj_8A9UMp7KQAOxenxlhaS_ffkOkxJHPX7qjVWyJ101TT',900);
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
INSERT INTO "outsiders" VALUES('u_9bbbeaf09b8086697cbe93e6','http://127.0.0.1:10007','','id-alice','{"sub":"id-alice","handle":"alice@acme.example","name":"Alice","emails":["alice@acme.example"],"domains":["acme.example"],"groups":["staff"],"groups_claim":"groups"}','["editors"]',0,'UTxeL2fYgWSmr2CZ1WRFrE7RalJqFu0UxUr1Omq2hQ0','mk_Z9-pWBpR8NdV.gAAAAABrQKvhvJSkTcQ_HRIZB3yozSEgIApym9KPzJP8UExOKW54GImHpeQi6FpJ3SJhPZW1RUwzcRMEBf31Uyr1kNW4pA0cA2k-VcCbXmdCNodD6LhMzeTNqTlCXhYW_sx06Vf1fV8aCN4_zqc_WhGwr7Wfi7hNZw==','authz',1799400417,0,NULL,0);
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
INSERT INTO "passkeys" VALUES('svxpGWxF5UgV3mH_c1gchw','u_25841047919fd1564375f939','Laptop','pQECAyYgASFYIHqn9ZGSfkdibCmFSP9Ztbq9/67/W2izQCudpcN7DOdWIlggWGIrFJSnCnLVg7ogBIjwQp+pSeBzOAQRnH7FiSgmaDQ=',0,'[]',1799400418,NULL);
CREATE TABLE passwords (
	person_id TEXT NOT NULL,
	hash TEXT NOT NULL,
	CONSTRAINT pk_passwords PRIMARY KEY (person_id),
	CONSTRAINT fk_passwords_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "passwords" VALUES('u_8de57dac5865dd8bbcc23cc2','$argon2id$v=19$m=19456,t=2,p=1$JkdnVl7RUaEANHE1sOLvlg$BoOBTfDi8K4h96ZSIY8G20J47IjJBwRdYNYeahE+u1o');
INSERT INTO "passwords" VALUES('u_10bd6cd4ffddba9d50e3125b','$argon2id$v=19$m=19456,t=2,p=1$JkdnVl7RUaEANHE1sOLvlg$BoOBTfDi8K4h96ZSIY8G20J47IjJBwRdYNYeahE+u1o');
INSERT INTO "passwords" VALUES('u_21c1eb39496bc449b3e9f988','$argon2id$v=19$m=19456,t=2,p=1$JkdnVl7RUaEANHE1sOLvlg$BoOBTfDi8K4h96ZSIY8G20J47IjJBwRdYNYeahE+u1o');
INSERT INTO "passwords" VALUES('u_25841047919fd1564375f939','$argon2id$v=19$m=19456,t=2,p=1$JkdnVl7RUaEANHE1sOLvlg$BoOBTfDi8K4h96ZSIY8G20J47IjJBwRdYNYeahE+u1o');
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
INSERT INTO "people" VALUES('u_8de57dac5865dd8bbcc23cc2','alice','local',NULL,NULL,'["editors"]',1,0,'TqbQ2tkDBiyyToGzB3Kk',1799400417,1799400419);
INSERT INTO "people" VALUES('u_10bd6cd4ffddba9d50e3125b','bob','local','Bob',NULL,'["editors"]',0,0,'mRWuf48riGixmti7L4gc',1799400417,1799400417);
INSERT INTO "people" VALUES('u_21c1eb39496bc449b3e9f988','dave','local',NULL,NULL,'["editors"]',0,1,'ba7GDtjBHRy5m8QdACY9',1799400417,1799400417);
INSERT INTO "people" VALUES('u_25841047919fd1564375f939','erin','local',NULL,NULL,'["editors"]',0,0,'X7DlyaQwpVCZCgCpOhHN',1799400417,1799400418);
INSERT INTO "people" VALUES('u_9bbbeaf09b8086697cbe93e6','acme:alice','acme','Alice','alice@acme.example','["editors"]',0,0,'Z8Kxid6hiFXbOI1_m0eZ',1799400417,1799400417);
INSERT INTO "people" VALUES('u_b3327fad4d54533344b6a71f','carol','local',NULL,NULL,'[]',0,0,'emZFIw68HwI8aLsD1zW2',1799400418,NULL);
CREATE TABLE recovery_codes (
	person_id TEXT NOT NULL,
	digest TEXT NOT NULL,
	CONSTRAINT pk_recovery_codes PRIMARY KEY (person_id, digest),
	CONSTRAINT fk_recovery_codes_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','a5f5QGsKMkpmYEqeWwb-7rM-zxySYV2scrX4EVl4W50');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','BL4DWt8L8K2r515gdLfPBSN0XedSqKiiVhNhGJxf9jU');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','ZCDwXcjaE_hAPcHYuTV44nmazxAE1cJml3L5Pt57tos');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','LUXOvueTIp8rBEPn3Q5SHJ4NGwDOrPVyLshaAjaWo5c');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','dHMqHzXFeiiCIowAZr1XR3y7Wm56vhjP2ycNacUAnqg');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','6LiHod4Mnn25bHLuxuPsOAq4uYk7dnkz_78il_5RTFo');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','NIctphfZrETCcv7RsY76JXqcLrd6TDwl7mYmfUjPqW8');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','TDRju452xhRzA9q425XXKYRr39qUlGalR7A72beRHk8');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','N3IwbU7ZOmMPgZRvKimOFujLXyRbrHWGtNDg0NlsCHk');
INSERT INTO "recovery_codes" VALUES('u_10bd6cd4ffddba9d50e3125b','6wXTgDmkVQraoCO1dOdgEB2mJSlI8iHn9GAhNCYASlM');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','5LzI4ORR56_x-Q2XTvTNl48y2won6Jis8RjDE19jsao');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','qR1UZhEqLAHG6MS_x7jfn7NBBRFQkCmQ8-E2aC0Kf2g');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','GTlpId4zeKXUPSoUi2JosHGJOdfRK8noCMOm8gEp5HY');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','HyE3rY42GhYEtxxcWeJuXyYHr0Su_4AYVqR_CqubO7U');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','QZqZKH4givtik_IVi54dJzNtxpm4nrN1Yx62Pg-mgmo');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','DQ1f79K1z4mpIr6Js50jHt2olanJomAWqSC1vDSH6wI');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','SNG1KiDyY5wUl2UTQOfz9W7_B-a-gL6FJnZm-pLBAI0');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','YDPQYjj2XR-_g_Ty0TQjqimbRjZYGmLlD-mIgU8ySYA');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','2le0fZWtvTUOB7WBnUNN9VESzWM3SXFO-TeH9LEW7Ks');
INSERT INTO "recovery_codes" VALUES('u_25841047919fd1564375f939','88lAayaOkFcT70vQJRB6k2WPyFBq4jHXn_R8zyKfw3U');
CREATE TABLE replicas (
	host TEXT NOT NULL,
	pid BIGINT NOT NULL,
	key_file TEXT,
	master_ids TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_replicas PRIMARY KEY (host, pid)
);
CREATE TABLE revocations (
	seq BIGINT NOT NULL,
	tag TEXT NOT NULL,
	mark TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_revocations PRIMARY KEY (seq)
);
INSERT INTO "revocations" VALUES(1,'001f74c297c7710b','aYplTfvShp4n2AXZlfW7',1799401617);
INSERT INTO "revocations" VALUES(2,'ec7baef34a0b0b87','RzDYaXt8wdgUqdkBmqt6',1799401617);
INSERT INTO "revocations" VALUES(3,'3bf0bd536700908b','i8YFSP_xTu103whF1jnX',1799401617);
INSERT INTO "revocations" VALUES(4,'bfa5c9599bb52284','PbNDHHXPYB4_ZH7wAb_T',1799401617);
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
INSERT INTO "sessions" VALUES('1N42fhUZ37pKOVk4IbGAyHnHeJ4m6S1e4Xs-J18eBlo','u_8de57dac5865dd8bbcc23cc2','password','inSpo0-mRJ2afJuptmcM2AicJeCq4rGRwFZPP8YU3co','192.0.2.1',1799400417,1799443617);
INSERT INTO "sessions" VALUES('XQgHyf6a1uM9eu2HFOZeQoygzE_LDnHPDudpDkpr3Pc','u_9bbbeaf09b8086697cbe93e6','upstream:acme','inSpo0-mRJ2afJuptmcM2AicJeCq4rGRwFZPP8YU3co','192.0.2.1',1799400417,1799443617);
INSERT INTO "sessions" VALUES('2tz4PRGoWuS-FvtVPgT3X7odgh90o9LsyGDh93GSq_E','u_10bd6cd4ffddba9d50e3125b','totp','RBuyJsXejiGDuMzj4JKOdwZmBc3ZyBC5rw7uAyZe3gE','192.0.2.1',1799400417,1799443617);
INSERT INTO "sessions" VALUES('yIV5mpTy2mitV4Y39AGFvw0rxnq0ttRE6HAmFHgGMZo','u_25841047919fd1564375f939','passkey','RBuyJsXejiGDuMzj4JKOdwZmBc3ZyBC5rw7uAyZe3gE','192.0.2.1',1799400418,1799443618);
INSERT INTO "sessions" VALUES('IEq6e8pXLDftLxspLECtf2WSLsfdOzq-PseHRTHZS1Q','u_8de57dac5865dd8bbcc23cc2','password','SuZn0EQPpdbMJeSx9wGZai2SPtKAzCtzdKSR5VZVZo4','192.0.2.1',1799400419,1799443619);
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
INSERT INTO "signing_keys" VALUES('a4caf0ddd422fe43','ES256','active','{"crv":"P-256","x":"Dtva8xA6bO7ilLlN98rkPyhO7fG4vEj5prFrApbVptk","y":"ao8jFgGR7JKec4o0l-ZNEfUueq6JM5boj9VjqxQRsLY","kty":"EC","kid":"a4caf0ddd422fe43","alg":"ES256","use":"sig"}','mk_Z9-pWBpR8NdV.gAAAAABrQKvhM-n47WzeW9yCI35FBDK4MrNdPOFpyngEVOJTPREOl-nSXWrJE6B8QaKuVgGi0NhvGZwi1qH0rFB_fHR0zoV2jr4riSj7eyJUrjK9cYhJCotZaaNCr78BeJEhehkr8F7pF9oXOOTMcCVo7njCkuErai3GIQv3g26yqcH33tOzgmsTKotWPl8hhM60sBQlkfIN4yxYn15x_-VXl0JFEwwWO6apnPQ04ReIa7EOoxrPy3-Q2dUQ1vnbYyQifN1IomSfsYz6dfJa6sJ_R7j3AXy6GRtvIFzaF-KXZRwgGwFS8DJ4na9l0Fc1GPnvXt3VgH_y5neniW1VpFKm-ope0g1CrN8DMsV1-EGysG2XBbsIzFlJZBOV0axmnGs5yIrt1Ysa9YgBNdbz1PJBgVs6jLZGyQ==',1799400417,1799400417,NULL);
INSERT INTO "signing_keys" VALUES('bf19af576a1c94fe','ES256','next','{"crv":"P-256","x":"TABwxuBjiFxez_FkdKf3kbXCEmTt_q9TqNsMEjnPU_c","y":"DSgypRM6GEFbEC94w57IZk29dlG7e3p5SssueR2MCLA","kty":"EC","kid":"bf19af576a1c94fe","alg":"ES256","use":"sig"}','mk_Z9-pWBpR8NdV.gAAAAABrQKvhIqxZKBOcgzTkn_ByRua4WwWwQ6EzjIEVO9qPRepQMBcjqTjAdoraBW8KIppeCDYWa2QjXtCfGpccLyjxcd3xV7WuEqbZguUxBm25Dz9LvMFmEcC_dLzkU_qKt6lDmd4t7Vp6_NLGsHzfdDA8L1aeFbZZuo7y6uEc6X6XlpScgx-XwZvyp_iAbQaijEWMND3fwIOTMFIqROIt4vzYdffiRoCNlMVMpZM-UtdCTWUnL6s7onvxKnjh5-wAYVBTl1Tqd57hQQpXT2fWn9pQf5eOEqI2pGPD_-S_yOIIrrJmXkTaQrD4wyCHpC8vqdEDwK_XipW7HIc85BwL70mT4SAqfdY8FN7N_kO026jiirYsPKcIfUKqP3vBMnL9Rpzsvu0XvZ9Klq6LGiS2B-lPB_E7Yg==',1799400417,NULL,NULL);
CREATE TABLE throttles (
	"key" TEXT NOT NULL,
	attempts BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_throttles PRIMARY KEY ("key")
);
INSERT INTO "throttles" VALUES('revoked:u_8de57dac5865dd8bbcc23cc2',2,1799401617);
INSERT INTO "throttles" VALUES('revoked:holderYjmddJSmSjo0S_DPDEVG',2,1799401617);
INSERT INTO "throttles" VALUES('b478RacoR1Bt_DJGQBnJ8ZaEqK01D8KGmFrPBgbzUYI',2,1799400477);
INSERT INTO "throttles" VALUES('NrYzinyyyJ4s48DvYN5d8z2yz6YKT1-3v2RQPjLKStM',1,1799401018);
INSERT INTO "throttles" VALUES('w8_Mp5sKd3kbPdui3ikZpAVGCs9zQdzwrZBdpTrIWqk',1,1799401018);
INSERT INTO "throttles" VALUES('UlgWgvTmwSRI9xFjLWbHMLAfRGjgkSz28VPrfh2tV90',1,1799401018);
INSERT INTO "throttles" VALUES('Sod7MS3g7-6GPxQYFT0z-cBzGVVq3ghQMQlAKDlAHFk',1,1799401018);
CREATE TABLE tickets (
	id TEXT NOT NULL,
	kind TEXT NOT NULL,
	person_id TEXT,
	payload TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_tickets PRIMARY KEY (id)
);
INSERT INTO "tickets" VALUES('fYZDhi5CoALK_8NiAiFmtfMTQDxRsJFfPir_erqi0nU','known_browser','u_8de57dac5865dd8bbcc23cc2','{}',1814952417);
INSERT INTO "tickets" VALUES('mYi1IwPO--9CxtZXJVLsI2DN58XiH2IleeBmqikTEGU','upstream_trip',NULL,'{"destination":"/authorize?response_type=code&client_id=https%3A%2F%2Fapp.example%2Fclient.json&redirect_uri=https%3A%2F%2Fapp.example%2Fcallback&resource=https%3A%2F%2Fnotes.example%2Fmcp&state=state&code_challenge=DBIZbzepC8-1rzqEtixDEB3IPEo1y4qcjxznZ7J3mpE&code_challenge_method=S256","afresh":false,"began_at":1799400417}',1799402217);
INSERT INTO "tickets" VALUES('mYi1IwPO--9CxtZXJVLsI2DN58XiH2IleeBmqikTEGU.used','upstream_trip_used',NULL,'{}',1799402217);
INSERT INTO "tickets" VALUES('1MwkmrgQB1uqn4z6eKMrA0mTH0fs8WPkOe-UrkK3iSQ','upstream_trip',NULL,'{"destination":"/account","afresh":false,"began_at":1799400417}',1799402217);
INSERT INTO "tickets" VALUES('bvoRJwbvfq9E_KGNX866jgPoogkG6Ri2-EuD1ydAfjw','client_assertion',NULL,'{}',1799400537);
INSERT INTO "tickets" VALUES('YtWoJGJfMC8KKIJPy5YfGkFUL7agKb0ekue_vudKxYo','proof',NULL,'{}',1799400657);
INSERT INTO "tickets" VALUES('o7aWZCcoLTHgCFzNSpi98BAwqpyA_V9_CLzRz9e7WrU','proof',NULL,'{}',1799400657);
INSERT INTO "tickets" VALUES('oZxa9puL2n7pa-LQIA8wxWHZ43mb6tJrSkGPMWmHwQs','known_browser','u_10bd6cd4ffddba9d50e3125b','{}',1814952418);
INSERT INTO "tickets" VALUES('kEhkwyq7Jr7Y1Afh8OeHXHKmoDI1StGMaKwncgiAvWY','second_step','u_10bd6cd4ffddba9d50e3125b','{}',1799401018);
INSERT INTO "tickets" VALUES('6B_O13U75Mv2P8TdS9K2Jpfaj64x0h40nC3jNr-_kSQ','challenge',NULL,'{}',1799402278);
INSERT INTO "tickets" VALUES('rBT21Fx8VMFJlZr42AfzVhrYSAslXbd0kSe-0nrnUB4','known_browser','u_25841047919fd1564375f939','{}',1814952418);
INSERT INTO "tickets" VALUES('k06-nZXX-BY7yRaQPBef6n9Du9oXGK5_qgHH1dO6ziU','set_up','u_b3327fad4d54533344b6a71f','{}',1799486818);
INSERT INTO "tickets" VALUES('VaZmCilwOUVlSpg-1vbPsmAdEkjfm-EElZjNMnUkbOc','pushed_request',NULL,'{"client_id":"https://app.example/client.json","query":"client_id=https%3A%2F%2Fapp.example%2Fclient.json&response_type=code&redirect_uri=https%3A%2F%2Fapp.example%2Fcallback&resource=https%3A%2F%2Fnotes.example%2Fmcp&state=state&code_challenge=DBIZbzepC8-1rzqEtixDEB3IPEo1y4qcjxznZ7J3mpE&code_challenge_method=S256"}',1799401018);
INSERT INTO "tickets" VALUES('7ZsWkYK0QD0tyQDO4-_T_9Rz0k_KVrj_-gyvUB_lfhE','user_code',NULL,'{"client_id":"https://app.example/client.json","auth_method":"none","resource":"https://notes.example/mcp","scopes":["notes:read"],"dpop_key":null,"address":"192.0.2.1","asked_at":1799400418,"grant_id":"g_6b40abe24c72d030941024b4","user_ticket":"7ZsWkYK0QD0tyQDO4-_T_9Rz0k_KVrj_-gyvUB_lfhE"}',1799401018);
INSERT INTO "tickets" VALUES('xfDwSBG-9eGSbs57fx9YDb01VDxzmp6fbJjv7-TcDp4','device_code',NULL,'{"client_id":"https://app.example/client.json","auth_method":"none","resource":"https://notes.example/mcp","scopes":["notes:read"],"dpop_key":null,"address":"192.0.2.1","asked_at":1799400418,"grant_id":"g_6b40abe24c72d030941024b4","user_ticket":"7ZsWkYK0QD0tyQDO4-_T_9Rz0k_KVrj_-gyvUB_lfhE"}',1799401618);
INSERT INTO "tickets" VALUES('Yw29PiRATK0dSCJ2ULYmlwJcwCWZ15rsCfFA9iVoHYA','known_browser','u_8de57dac5865dd8bbcc23cc2','{}',1814952419);
CREATE INDEX ix_revocations_expires_at ON revocations (expires_at);
CREATE INDEX ix_revocations_mark ON revocations (mark);
CREATE INDEX ix_approvals_subject ON approvals (subject);
CREATE INDEX ix_approvals_approver_group ON approvals (approver_group);
CREATE INDEX ix_approvals_expires_at ON approvals (expires_at);
CREATE INDEX ix_people_admin ON people (admin);
CREATE INDEX ix_audit_event_id ON audit (event, id);
CREATE INDEX ix_audit_person_id_id ON audit (person_id, id);
CREATE INDEX ix_audit_client_id_id ON audit (client_id, id);
CREATE INDEX ix_audit_at ON audit (at);
CREATE INDEX ix_consents_client_id ON consents (client_id);
CREATE INDEX ix_consents_expires_at ON consents (expires_at);
CREATE INDEX ix_grants_created_at_id ON grants (created_at, id);
CREATE INDEX ix_grants_person_id_created_at_id ON grants (person_id, created_at, id);
CREATE INDEX ix_grants_client_id_created_at_id ON grants (client_id, created_at, id);
CREATE INDEX ix_grants_expires_at ON grants (expires_at);
CREATE INDEX ix_clients_created_at_id ON clients (created_at, id);
CREATE INDEX ix_clients_expires_at ON clients (expires_at);
CREATE INDEX ix_clients_kind_created_at_id ON clients (kind, created_at, id);
CREATE INDEX ix_throttles_expires_at ON throttles (expires_at);
CREATE INDEX ix_tickets_expires_at ON tickets (expires_at);
CREATE INDEX ix_tickets_person_id ON tickets (person_id);
CREATE INDEX ix_sessions_person_id ON sessions (person_id);
CREATE INDEX ix_sessions_expires_at ON sessions (expires_at);
CREATE INDEX ix_passkeys_person_id ON passkeys (person_id);
CREATE INDEX ix_outsiders_rules ON outsiders (rules);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('audit',38);
COMMIT;
