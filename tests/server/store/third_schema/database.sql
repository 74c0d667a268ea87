BEGIN TRANSACTION;
CREATE TABLE activity_caller_totals (
	day INTEGER NOT NULL,
	caller_id BIGINT NOT NULL,
	result SMALLINT NOT NULL,
	request_count BIGINT NOT NULL,
	call_count BIGINT NOT NULL,
	last_time BIGINT NOT NULL,
	CONSTRAINT pk_activity_caller_totals PRIMARY KEY (day, caller_id, result)
)
 WITHOUT ROWID

;
INSERT INTO "activity_caller_totals" VALUES(20823,1,2,3,3,1799182582321);
INSERT INTO "activity_caller_totals" VALUES(20824,1,2,3,3,1799268982333);
CREATE TABLE activity_callers (
	id INTEGER NOT NULL,
	digest BIGINT NOT NULL,
	resource TEXT NOT NULL,
	subject TEXT,
	username TEXT,
	groups TEXT NOT NULL,
	client_id TEXT,
	grant_id TEXT,
	client_key BIGINT NOT NULL,
	CONSTRAINT pk_activity_callers PRIMARY KEY (id),
	CONSTRAINT uq_activity_callers_digest UNIQUE (digest)
);
INSERT INTO "activity_callers" VALUES(1,-9024592028278351679,'https://notes.example/mcp','u_4344eaa041f3b1e21c117f77','alice','["editors"]','https://app.example/client.json','g_6b414d762970a6ea27f80432',-7001281160015690203);
CREATE TABLE activity_calls (
	time BIGINT NOT NULL,
	id BIGINT NOT NULL,
	segment_id BIGINT NOT NULL,
	caller_id BIGINT NOT NULL,
	operation_id BIGINT NOT NULL,
	result SMALLINT NOT NULL,
	duration_us BIGINT NOT NULL,
	request_bytes BIGINT NOT NULL,
	response_bytes BIGINT NOT NULL,
	method TEXT,
	name TEXT,
	reason TEXT,
	trace_id TEXT,
	arguments TEXT,
	connections TEXT,
	CONSTRAINT pk_activity_calls PRIMARY KEY (time, id)
)
 WITHOUT ROWID

;
INSERT INTO "activity_calls" VALUES(1799182582321,1,0,1,1,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799182582321,2,0,1,1,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799182582321,3,0,1,2,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799268982333,4,0,1,1,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799268982333,5,0,1,1,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799268982333,6,0,1,2,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799441722349,7,1,1,1,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799441722349,8,1,1,1,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "activity_calls" VALUES(1799441722349,9,1,1,2,3,12500,100,200,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE activity_operation_totals (
	day INTEGER NOT NULL,
	client_key BIGINT NOT NULL,
	operation_id BIGINT NOT NULL,
	result SMALLINT NOT NULL,
	request_count BIGINT NOT NULL,
	call_count BIGINT NOT NULL,
	CONSTRAINT pk_activity_operation_totals PRIMARY KEY (day, client_key, operation_id, result)
)
 WITHOUT ROWID

;
INSERT INTO "activity_operation_totals" VALUES(20823,-7001281160015690203,1,2,2,2);
INSERT INTO "activity_operation_totals" VALUES(20823,-7001281160015690203,2,2,1,1);
INSERT INTO "activity_operation_totals" VALUES(20823,0,1,2,2,2);
INSERT INTO "activity_operation_totals" VALUES(20823,0,2,2,1,1);
INSERT INTO "activity_operation_totals" VALUES(20824,-7001281160015690203,1,2,2,2);
INSERT INTO "activity_operation_totals" VALUES(20824,-7001281160015690203,2,2,1,1);
INSERT INTO "activity_operation_totals" VALUES(20824,0,1,2,2,2);
INSERT INTO "activity_operation_totals" VALUES(20824,0,2,2,1,1);
CREATE TABLE activity_operations (
	id INTEGER NOT NULL,
	digest BIGINT NOT NULL,
	resource TEXT NOT NULL,
	method TEXT,
	name TEXT,
	CONSTRAINT pk_activity_operations PRIMARY KEY (id),
	CONSTRAINT uq_activity_operations_digest UNIQUE (digest)
);
INSERT INTO "activity_operations" VALUES(1,-8534434518822337539,'https://notes.example/mcp','tools/call','read');
INSERT INTO "activity_operations" VALUES(2,4057781771736629018,'https://notes.example/mcp','tools/call','écrire');
CREATE TABLE activity_reports (
	digest BIGINT NOT NULL,
	received_at BIGINT NOT NULL,
	CONSTRAINT pk_activity_reports PRIMARY KEY (digest)
)
 WITHOUT ROWID

;
INSERT INTO "activity_reports" VALUES(-4737656443222056272,1799441782323);
INSERT INTO "activity_reports" VALUES(7685103626051214811,1799441782334);
INSERT INTO "activity_reports" VALUES(-480537100220017609,1799441782349);
CREATE TABLE activity_resources (
	url TEXT NOT NULL,
	reported_at BIGINT NOT NULL,
	dropped_count BIGINT NOT NULL,
	dropped_at BIGINT,
	CONSTRAINT pk_activity_resources PRIMARY KEY (url)
);
INSERT INTO "activity_resources" VALUES('https://notes.example/mcp',1799441782349,0,NULL);
CREATE TABLE activity_segments (
	id BIGINT NOT NULL,
	start_time BIGINT NOT NULL,
	previous_call_id BIGINT NOT NULL,
	CONSTRAINT pk_activity_segments PRIMARY KEY (id),
	CONSTRAINT uq_activity_segments_start_time UNIQUE (start_time)
);
INSERT INTO "activity_segments" VALUES(0,0,0);
INSERT INTO "activity_segments" VALUES(1,1799268982334,6);
CREATE TABLE activity_state (
	id INTEGER NOT NULL,
	last_call_id BIGINT NOT NULL,
	calls_since BIGINT NOT NULL,
	totals_since BIGINT NOT NULL,
	CONSTRAINT pk_activity_state PRIMARY KEY (id)
);
INSERT INTO "activity_state" VALUES(1,9,0,0);
CREATE TABLE activity_summaries (
	id BIGINT NOT NULL,
	source TEXT NOT NULL,
	first_day BIGINT NOT NULL,
	end_day BIGINT NOT NULL,
	status TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	CONSTRAINT pk_activity_summaries PRIMARY KEY (id)
);
INSERT INTO "activity_summaries" VALUES(1303700993300385575,'totals',20823,20824,'complete',1799441782000);
INSERT INTO "activity_summaries" VALUES(3300542425236983581,'calls',20823,20824,'complete',1799441782000);
CREATE TABLE activity_summary_parts (
	summary_id BIGINT NOT NULL,
	"key" BIGINT NOT NULL,
	counts TEXT NOT NULL,
	CONSTRAINT pk_activity_summary_parts PRIMARY KEY (summary_id, "key")
);
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,-8569418503317028286,'[["https://notes.example/mcp",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,-8092120695169215615,'[["https://app.example/client.json",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,-3765458100423595196,'[["editors",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,-3391147335176203043,'[["editors",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,-2957995062698437625,'[["editors",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,-1792697952323031469,'[["https://notes.example/mcp",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,-212926269338338608,'[["u_4344eaa041f3b1e21c117f77",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,1828564506462264464,'[["editors",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,4976176399571371842,'[["https://notes.example/mcp",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,7073948239003557698,'[[1,{"3":2}],[2,{"3":1}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,7499517839407108246,'[["https://app.example/client.json",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,8534677741287730531,'[["https://app.example/client.json",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(1303700993300385575,8932459974070397553,'[["https://app.example/client.json",{"3":3}]]');
INSERT INTO "activity_summary_parts" VALUES(3300542425236983581,-3970610553167447936,'[["https://app.example/client.json",{"3":2}]]');
INSERT INTO "activity_summary_parts" VALUES(3300542425236983581,-3141445088235026851,'[[1,{"3":2}],[2,{"3":1}]]');
INSERT INTO "activity_summary_parts" VALUES(3300542425236983581,-2867375075965457417,'[[1,{"3":2}],[2,{"3":1}]]');
INSERT INTO "activity_summary_parts" VALUES(3300542425236983581,-1096093260222353771,'[["editors",{"3":2}]]');
INSERT INTO "activity_summary_parts" VALUES(3300542425236983581,-242595987402666747,'[["editors",{"3":1}]]');
INSERT INTO "activity_summary_parts" VALUES(3300542425236983581,7444673876468861287,'[["https://app.example/client.json",{"3":1}]]');
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0010');
CREATE TABLE approval_dependencies (
	approval_id TEXT NOT NULL,
	revocation_id TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_approval_dependencies PRIMARY KEY (approval_id, revocation_id)
);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','_Znpb-el7tPXz9N4Lw4i',1799442982);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','UiLDsLDy',1799442982);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','holderu3riENR_KZjtjKBGbEXa',1799442982);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','xvpZmfNwLPQ2rU3X26ZD',1799442982);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','xG1y90mJ',1799442982);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','idjG8EpnPS_VFCGnA0mt',1799442982);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','WfgO3c5i',1799442982);
INSERT INTO "approval_dependencies" VALUES('a_488dda067d6acbd36383b452','ZYL9f91xSA-Owi6Gboau',1799442982);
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
	call_digest TEXT,
	used_at BIGINT,
	withdrawn_at BIGINT,
	withdrawal_reason TEXT,
	withdrawer_name TEXT,
	CONSTRAINT pk_approvals PRIMARY KEY (id)
);
INSERT INTO "approvals" VALUES('a_488dda067d6acbd36383b452','3A9otHDMRzG1r5opnC1ZoCHfvgBqyXGhSVf3Jpee3EU','u_4344eaa041f3b1e21c117f77','alice',NULL,'https://app.example/client.json','Example App','g_6b414d762970a6ea27f80432','https://notes.example/mcp',NULL,'tools/call','pay','mk_aKZ-mV2MVNBC.gAAAAABrQU12fQn_nBn48ycOa_hqbWxQJgM-H8SPx0lk__-xbb-FgntPs1QHRs8PQ9C8HlmrW6sQj-bnBDOvE7OI8sxSHWY23UWRmNVwKABoxxUuMI_Tf6NgdHABeXjz2VLoolNQrZ9b7QgKNULd_AtDZBiCH66Ws-mBoRptWoyA9jRb528hIH3Vh7wtgqEmT9f1ubRkegC4O4V1Oax0WPkdPmAkhTupjGuuY58uuGLC_WDAuoixVBCJtFiwi7NeIri3PEbufHpNp-WTbu7XZxam501trba53w==','pending',0,NULL,NULL,1799441782,NULL,1799442682,'PJ9IGc9rkjhROEuciY5Yqu2wNnjm4TJKR9Vuxl8LwHA',NULL,NULL,NULL,NULL);
CREATE TABLE audit (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	at BIGINT NOT NULL,
	event TEXT NOT NULL,
	actor TEXT NOT NULL,
	address TEXT,
	person_id TEXT,
	client_id TEXT,
	resource TEXT,
	detail TEXT NOT NULL,
	username TEXT,
	client_name TEXT,
	actor_person_id TEXT,
	actor_client_name TEXT
);
INSERT INTO "audit" VALUES(1,1799441781,'key.created','system',NULL,NULL,NULL,NULL,'{"kid":"5c008ce7d232730a"}',NULL,NULL,NULL,NULL);
INSERT INTO "audit" VALUES(2,1799441781,'person.added','upstream:app',NULL,'u_6e63522a139b8c0ff45f1196',NULL,NULL,'{"issuer":"app","tenant":"","subject":"7","username":"app:dana"}','app:dana',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(3,1799441781,'person.updated','upstream:app',NULL,'u_6e63522a139b8c0ff45f1196',NULL,NULL,'{"changed":{"custom_claims":["plan","tenant"]},"username":"app:dana"}','app:dana',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(4,1799441781,'consent.given','person:app:dana','127.0.0.1','u_6e63522a139b8c0ff45f1196','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}','app:dana','Example App','u_6e63522a139b8c0ff45f1196',NULL);
INSERT INTO "audit" VALUES(5,1799441781,'grant.created','client:https://app.example/client.json','127.0.0.1','u_6e63522a139b8c0ff45f1196','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b414d75370c6689a7eabc55","scope":"notes:read"}','app:dana','Example App',NULL,NULL);
INSERT INTO "audit" VALUES(6,1799441781,'person.added','system',NULL,'u_4344eaa041f3b1e21c117f77',NULL,NULL,'{"username":"alice","groups":["editors"],"admin":true,"auditor":false}','alice',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(7,1799441781,'person.added','system',NULL,'u_2891174a5404a3d94737dbd2',NULL,NULL,'{"username":"bob","groups":[],"admin":false,"auditor":false}','bob',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(8,1799441781,'person.updated','cli:root',NULL,'u_2891174a5404a3d94737dbd2',NULL,NULL,'{"username":"bob","changed":{"auditor":true,"name":"Bob O''Neill 😀"}}','bob',NULL,NULL,NULL);
INSERT INTO "audit" VALUES(9,1799441781,'sign_in.succeeded','person:bob','192.0.2.1','u_2891174a5404a3d94737dbd2',NULL,NULL,'{"method":"password"}','bob',NULL,'u_2891174a5404a3d94737dbd2',NULL);
INSERT INTO "audit" VALUES(10,1799441781,'factor.added','person:bob','192.0.2.1','u_2891174a5404a3d94737dbd2',NULL,NULL,'{"kind":"totp"}','bob',NULL,'u_2891174a5404a3d94737dbd2',NULL);
INSERT INTO "audit" VALUES(11,1799441781,'factor.added','person:bob','192.0.2.1','u_2891174a5404a3d94737dbd2',NULL,NULL,'{"kind":"passkey"}','bob',NULL,'u_2891174a5404a3d94737dbd2',NULL);
INSERT INTO "audit" VALUES(12,1799441781,'sign_in.failed','anonymous','192.0.2.1',NULL,NULL,NULL,'{"method":"password","reason":"wrong"}',NULL,NULL,NULL,NULL);
INSERT INTO "audit" VALUES(13,1799441782,'sign_in.succeeded','person:alice','192.0.2.1','u_4344eaa041f3b1e21c117f77',NULL,NULL,'{"method":"password"}','alice',NULL,'u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(14,1799441782,'consent.given','person:alice','192.0.2.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}','alice','Example App','u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(15,1799441782,'grant.created','client:https://app.example/client.json','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b414d76138125334a50e2d8","scope":"notes:read"}','alice','Example App',NULL,NULL);
INSERT INTO "audit" VALUES(16,1799441782,'grant.revoked','client:https://app.example/client.json','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b414d76138125334a50e2d8","scope":"notes:read","reason":"revoked_by_client"}','alice','Example App',NULL,NULL);
INSERT INTO "audit" VALUES(17,1799441782,'client.created','cli:root',NULL,NULL,'c_43beb5529b16776752275239',NULL,'{"name":"MCP Server","allowance":{"serves":["https://notes.example/mcp"]}}',NULL,'MCP Server',NULL,NULL);
INSERT INTO "audit" VALUES(18,1799441782,'sign_in.succeeded','person:alice','127.0.0.1','u_4344eaa041f3b1e21c117f77',NULL,NULL,'{"method":"password"}','alice',NULL,'u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(19,1799441782,'consent.given','person:alice','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"scope":"notes:read"}','alice','Example App','u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(20,1799441782,'grant.created','client:https://app.example/client.json','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"grant_id":"g_6b414d762970a6ea27f80432","scope":"notes:read"}','alice','Example App',NULL,NULL);
INSERT INTO "audit" VALUES(21,1799441782,'connection.agreed','person:alice','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"connection":"vendor"}','alice','Example App','u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(22,1799441782,'connection.connected','person:alice','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"connection":"vendor","scope":""}','alice','Example App','u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(23,1799441782,'connection.agreed','person:alice','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"connection":"search"}','alice','Example App','u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(24,1799441782,'connection.connected','person:alice','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"connection":"search","scope":""}','alice','Example App','u_4344eaa041f3b1e21c117f77',NULL);
INSERT INTO "audit" VALUES(25,1799441782,'approval.requested','client:c_43beb5529b16776752275239','127.0.0.1','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','{"approval_id":"a_488dda067d6acbd36383b452","grant_id":"g_6b414d762970a6ea27f80432","requester":"alice","method":"tools/call","name":"pay","fingerprint":"3A9otHDMRzG1r5opnC1ZoCHfvgBqyXGhSVf3Jpee3EU","group":null,"approver":null,"approver_id":null}','alice','Example App',NULL,'MCP Server');
INSERT INTO "audit" VALUES(26,1799441782,'client.created','cli:root',NULL,NULL,'c_220bb10417ed96569d73df4f',NULL,'{"name":"Reporting server","allowance":{"serves":["https://notes.example/mcp"]}}',NULL,'Reporting server',NULL,NULL);
INSERT INTO "audit" VALUES(27,1799441782,'client.created','cli:root',NULL,NULL,'c_590514a8b5519ff17132c049',NULL,'{"name":"Automation","allowance":{"grants":["client_credentials"],"resources":[],"admin_scopes":["admin:read","admin:write","audit:read"]}}',NULL,'Automation',NULL,NULL);
INSERT INTO "audit" VALUES(28,1799441782,'client.created','client:c_590514a8b5519ff17132c049','127.0.0.1',NULL,'c_053dd56c6bf57f80a6b384a6',NULL,'{"name":"Reports","allowance":{}}',NULL,'Reports',NULL,'Automation');
INSERT INTO "audit" VALUES(29,1799441782,'client.created','cli:root',NULL,NULL,'c_e2cb913abfa34d632b0b82f0',NULL,'{"name":"Automation","allowance":{"grants":["client_credentials"],"resources":[],"admin_scopes":["scim"]}}',NULL,'Automation',NULL,NULL);
INSERT INTO "audit" VALUES(30,1799441782,'person.added','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_843dcf2f8cdc589f107278f9',NULL,NULL,'{"issuer":"https://login.example","tenant":"","subject":"id-erin","username":"acme:erin"}','acme:erin',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(31,1799441782,'scim.user_created','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_843dcf2f8cdc589f107278f9',NULL,NULL,'{"scim_id":"u_843dcf2f8cdc589f107278f9","name":"erin@acme.example"}','acme:erin',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(32,1799441782,'person.updated','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_843dcf2f8cdc589f107278f9',NULL,NULL,'{"changed":{"email":"erin@acme.example"},"username":"acme:erin"}','acme:erin',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(33,1799441782,'scim.group_created','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1',NULL,NULL,NULL,'{"scim_id":"s_139eaf23d5df96086c5225b2","name":"Sales","added_count":1,"added":["u_843dcf2f8cdc589f107278f9"]}',NULL,NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(34,1799441782,'person.updated','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_843dcf2f8cdc589f107278f9',NULL,NULL,'{"changed":{"groups":["Sales"]},"username":"acme:erin"}','acme:erin',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(35,1799441782,'person.added','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_9c73c93eec6409301957cb03',NULL,NULL,'{"issuer":"https://login.example","tenant":"","subject":"id-frank","username":"acme:frank"}','acme:frank',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(36,1799441782,'scim.user_created','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_9c73c93eec6409301957cb03',NULL,NULL,'{"scim_id":"u_9c73c93eec6409301957cb03","name":"frank@acme.example"}','acme:frank',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(37,1799441782,'scim.user_updated','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_9c73c93eec6409301957cb03',NULL,NULL,'{"scim_id":"u_9c73c93eec6409301957cb03","name":"frank@acme.example","attributes":["active"]}','acme:frank',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(38,1799441782,'access.revoked','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_9c73c93eec6409301957cb03',NULL,NULL,'{"grants":0,"reason":"person_disabled"}','acme:frank',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(39,1799441782,'person.disabled','client:c_e2cb913abfa34d632b0b82f0','127.0.0.1','u_9c73c93eec6409301957cb03',NULL,NULL,'{"username":"acme:frank"}','acme:frank',NULL,NULL,'Automation');
INSERT INTO "audit" VALUES(40,1799441783,'client.created','cli:root',NULL,NULL,'c_95adb4948ce8256d82e98747',NULL,'{"name":"authz gateway","allowance":{}}',NULL,'authz gateway',NULL,NULL);
INSERT INTO "audit" VALUES(41,1799441783,'client.resources_changed','cli:root',NULL,NULL,'c_95adb4948ce8256d82e98747',NULL,'{"allowance":{"serves":["https://mcp.example/all","https://mcp.example/wiki"]}}',NULL,'authz gateway',NULL,NULL);
INSERT INTO "audit" VALUES(42,1799441783,'client.resources_changed','cli:root',NULL,NULL,'c_95adb4948ce8256d82e98747',NULL,'{"allowance":{"serves":["https://mcp.example/all","https://mcp.example/peer","https://mcp.example/wiki"]}}',NULL,'authz gateway',NULL,NULL);
CREATE TABLE authenticators (
	person_id TEXT NOT NULL,
	secret TEXT NOT NULL,
	last_step BIGINT NOT NULL,
	created_at BIGINT NOT NULL,
	CONSTRAINT pk_authenticators PRIMARY KEY (person_id),
	CONSTRAINT fk_authenticators_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "authenticators" VALUES('u_2891174a5404a3d94737dbd2','mk_aKZ-mV2MVNBC.gAAAAABrQU11S6LY3Vs_Hr_1inG8dYzFe3eJK2qsM7CXx9FRt2NapM_oIawa-o-A9FfnI5EG5bn-cwczfQKa5Eb7Qvfa1ULBTwJMv_r6q7YQ0ORHiI9hWiGSH_9uDHuaMSjRs0tmbPBg',59981392,1799441781);
CREATE TABLE client_uses (
	client_id TEXT NOT NULL,
	used_at BIGINT NOT NULL,
	CONSTRAINT pk_client_uses PRIMARY KEY (client_id)
)
 WITHOUT ROWID

;
INSERT INTO "client_uses" VALUES('c_43beb5529b16776752275239',1799441783);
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
	search_text TEXT,
	CONSTRAINT pk_clients PRIMARY KEY (id)
);
INSERT INTO "clients" VALUES('https://app.example/client.json','document','Example App','ZYL9f91xSA-Owi6Gboau',0,0,NULL,NULL,'{}','[]',1799441781,1799441781,NULL,NULL);
INSERT INTO "clients" VALUES('c_43beb5529b16776752275239','created','MCP Server','Vd6gDIyhTenTUgMhvNI_',1,0,'{"client_name": "MCP Server", "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"serves":["https://notes.example/mcp"]}','[{"digest":"xnHuoh6s_wbLETASzu3h6hhMqRtVYpMmC_b5y_XeYI8"}]',1799441782,NULL,NULL,NULL);
INSERT INTO "clients" VALUES('c_220bb10417ed96569d73df4f','created','Reporting server','ckm3EdTsrCc3pYXpnHGx',1,0,'{"client_name": "Reporting server", "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"serves":["https://notes.example/mcp"]}','[{"digest":"-01Qi7P-3L8EL9xgfAsa1d1CGydxZj3O7C1-4sqwjzk"}]',1799441782,NULL,NULL,NULL);
INSERT INTO "clients" VALUES('c_590514a8b5519ff17132c049','created','Automation','A2m_s7hvhy7DA9EKqaue',1,0,'{"client_name": "Automation", "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"grants":["client_credentials"],"resources":[],"admin_scopes":["admin:read","admin:write","audit:read"]}','[{"digest":"Z-whwzw4hdj2arcb_64YvWaFPAqec7l5o5RNXF60TyA"}]',1799441782,1799441782,NULL,NULL);
INSERT INTO "clients" VALUES('c_053dd56c6bf57f80a6b384a6','created','Reports','Mxt1MiPEJOVouCJOjHrC',1,0,'{"client_name": "Reports", "redirect_uris": ["https://reports.example/callback"], "grant_types": ["authorization_code", "refresh_token"], "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{}','[{"digest":"Yzk4OA6ii1eMmR5fNNThdLbEoI1kNMRJlBU87WdNERs"}]',1799441782,NULL,NULL,NULL);
INSERT INTO "clients" VALUES('c_e2cb913abfa34d632b0b82f0','created','Automation','b7WjSHNF0R2_o1ftysDE',1,0,'{"client_name": "Automation", "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"grants":["client_credentials"],"resources":[],"admin_scopes":["scim"]}','[{"digest":"ceWQ1lS0iLaoVP4WC61Z-epKa8aPPoDjAFQEvYGXDY8"}]',1799441782,1799441782,NULL,NULL);
INSERT INTO "clients" VALUES('c_95adb4948ce8256d82e98747','created','authz gateway','3JwdEtBmN8zz62JpE7Pq',1,0,'{"client_name": "authz gateway", "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}',NULL,'{"serves":["https://mcp.example/all","https://mcp.example/peer","https://mcp.example/wiki"]}','[{"digest":"EEaOwTEsFicHZ4jx5GpxDqbMjlAIzLEh2l3Gybbg6_4"}]',1799441783,NULL,NULL,NULL);
CREATE TABLE connection_agreements (
	id TEXT NOT NULL,
	caller_hash TEXT NOT NULL,
	user_id TEXT NOT NULL,
	name TEXT NOT NULL,
	identity TEXT NOT NULL,
	client_id TEXT NOT NULL,
	client_name TEXT NOT NULL,
	client_fingerprint TEXT NOT NULL,
	grant_id TEXT,
	resource TEXT NOT NULL,
	resource_chain TEXT NOT NULL,
	revocation_id TEXT NOT NULL,
	agreed_at BIGINT,
	refusal TEXT,
	expires_at BIGINT,
	CONSTRAINT pk_connection_agreements PRIMARY KEY (id),
	CONSTRAINT uq_connection_agreements_caller_hash UNIQUE (caller_hash)
);
INSERT INTO "connection_agreements" VALUES('FlNp0fKQC9u3gbR7_feAsQ','5ag-EyjPwYCR9wKqoWYHSel4duFYuRTAkofUJiVZYl8','u_4344eaa041f3b1e21c117f77','vendor','Cr7rUr7qYQdTNi9_kH8ivLgf8X5tE65pO7voUZJRQvU','https://app.example/client.json','Example App','M-vJnrrPfqik8d3pE0U7GzYwc9CKvcJPrhITX0VfHgU',NULL,'https://notes.example/mcp','["https://notes.example/mcp"]','eFEmnY8daBjfYtQ5Zy2p',1799441782,NULL,NULL);
INSERT INTO "connection_agreements" VALUES('NDhDT2-ph-6eYLdyfRsCmA','IF5Zftj1EaL68tpaHAP8H_klIbcvD2rOaRMtcVmEsgo','u_4344eaa041f3b1e21c117f77','search','VaU1gTl0lip32tr8mKa555z5dUumCctmKmOtMWaljRk','https://app.example/client.json','Example App','M-vJnrrPfqik8d3pE0U7GzYwc9CKvcJPrhITX0VfHgU',NULL,'https://notes.example/mcp','["https://notes.example/mcp"]','vXx3EfOKeVrElph3dsh-',1799441782,NULL,NULL);
CREATE TABLE connection_clients (
	id TEXT NOT NULL,
	record TEXT,
	lease_expires_at BIGINT NOT NULL,
	CONSTRAINT pk_connection_clients PRIMARY KEY (id)
);
INSERT INTO "connection_clients" VALUES('_Z_zRzXJG2pYZxYC-QBsKiw7hrfsqlbHyfQj7KYnNxo','mk_aKZ-mV2MVNBC.gAAAAABrQU12Gc7bjHXvKbE676fuhQ-cJGNZYkHr3NeR10BJGWQ53qSbfKZ-zjut0-iBlatxLWl2xDJfoDROIBCxZX8-w-j7bugOYfMaR7Tbzfo0tJzzeHZcZkKkrRSmj1vIDvrW3CBdsHXo15lS1EMjnyKVZ4nhtXcwcddfoVAc6Hd1tulpYEbR_U7AKc2otqCTWHcwSEll7k04HUv57uP17PyC-gkHSPYYYl5RVKy0Yz7xYL5MrCF9PhN6ymC3WpVYhm2gTovLIxaCPHUMFp_7Qb9SKlCc4Q==',0);
CREATE TABLE connection_credentials (
	user_id TEXT NOT NULL,
	name TEXT NOT NULL,
	id TEXT NOT NULL,
	identity TEXT NOT NULL,
	ciphertext TEXT NOT NULL,
	generation BIGINT NOT NULL,
	scopes TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	valid_until BIGINT,
	refresh_at BIGINT,
	rejected_at BIGINT,
	lease_id TEXT,
	locked_until BIGINT NOT NULL,
	failure TEXT,
	CONSTRAINT pk_connection_credentials PRIMARY KEY (user_id, name)
);
INSERT INTO "connection_credentials" VALUES('u_4344eaa041f3b1e21c117f77','vendor','bqi-piBTZNZc','Cr7rUr7qYQdTNi9_kH8ivLgf8X5tE65pO7voUZJRQvU','mk_aKZ-mV2MVNBC.gAAAAABrQU12jyqUox6GIAnIQCnmCbdHkXscDcqVcsx3swg5xW8IQf8br1QcQURaqgnMkNtxl_EYusvMT0GBzqsNA5QBELInX--1VdvgyF4YrKu0ASEaUgvtP_7FkikKxtlA8f9eSqHcbZmwLv0_dMSI4cGtOzX755Y5CeALwjyU08Ie_RXvNs_PhIFHOLsmVxHUui0qNidAerSxuie8BeJCbOkb8h_6JRT26Y8WTUz1W1qh5ggUGgb7fBGoQ05iA883RPnfHSS0zrx5xIyPG8TdqoOSU0_36JpJjvSJqmNEzcENat1CgINvinZgOpuYWsZpHmXsJRTP9VBMbdro78nBc9g_Bx08Yrt4zow4A_kYK9r_MgpiJhCAMVlHKFXtqAiekxJBjYTuNTsdIPmq7pa_B2CmyDE0LEdaqS4U-otpITgsRKQw7e_zUdQErvGAYD_odZSjl_2lAWzc7SjoiUyDCu3qTgvGhifAus-OBc6dAEI-luoJJLVYddazcfNy_jyi2jmfHA7FEHVlkbZtBWQ69AzIUJMxAL6139a6PSlHe0ZRzjBIm3Y367VjCFmO8jDDyH9ltZf90V9h4uR7FW3MAsLnjNnPZHx7noEQJAJIM4cGckJv08q_TqEKDjnhn3C_39njzYioIxGwteKOQqCMzs-eMWuPJzF9M_Gdnq6Wp4pZtDXK81eYRj4jfTMT57zjdAUbqtlD_4BBz1RseeQxZM2grMKTMIaH9U0YAheRvsXuSmu4xqPB2WyhTYtiKfW1KYdPvE2bkRZoxfSXx1pZaxHoc1lFczOm3yQAPb9cz2IjU812yWxX1RMj87yaFLhgYpovyiTl',0,'[]',1799441782,1799442382,1799442262,NULL,NULL,0,NULL);
INSERT INTO "connection_credentials" VALUES('u_4344eaa041f3b1e21c117f77','search','UUleWxZf_50M','VaU1gTl0lip32tr8mKa555z5dUumCctmKmOtMWaljRk','mk_aKZ-mV2MVNBC.gAAAAABrQU12NH33VPiLdAu4N1eXq3ebUdzYsFUPkNcMu7HMFlwmICC9J62okyIYCbHJ0coeAYSQRvcmgAPJbAzRmd-phrjnD5THyb1yI7Q6AW6PtWnlEiPa13shMoKBFjSu95HyRdEViYVTXUxaveLyAZgY9gnv_sj-opbX7b-ENwRYtC9iK6T9YECZ4hEpnBggtoFtPjq9U37ljSpw9CKkOOiLYw-Y5gRxk87AYBF34DiqltpkteDlrN70dT9X7IEQ-ojoXokPmK2HOk3Bn5lhPZByu9ju2_g68LXFTPlJdtfh8edWkTv5LPwk9c5aCfMmUlb3pMvO',0,'[]',1799441782,NULL,NULL,NULL,NULL,0,NULL);
CREATE TABLE consents (
	person_id TEXT NOT NULL,
	context TEXT NOT NULL,
	client_id TEXT NOT NULL,
	resource TEXT NOT NULL,
	scopes TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_consents PRIMARY KEY (person_id, context)
);
INSERT INTO "consents" VALUES('u_6e63522a139b8c0ff45f1196','pGyCZpWOCM4O-M1eDIEeWlBtlAZsk3yP6RcnfhvsqWY','https://app.example/client.json','https://notes.example/mcp','["notes:read"]',1830977781);
INSERT INTO "consents" VALUES('u_4344eaa041f3b1e21c117f77','pGyCZpWOCM4O-M1eDIEeWlBtlAZsk3yP6RcnfhvsqWY','https://app.example/client.json','https://notes.example/mcp','["notes:read"]',1830977782);
CREATE TABLE counters (
	name TEXT NOT NULL,
	value BIGINT NOT NULL,
	CONSTRAINT pk_counters PRIMARY KEY (name)
);
INSERT INTO "counters" VALUES('revocations',4);
INSERT INTO "counters" VALUES('changes',4);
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
	expires_at BIGINT NOT NULL, min_expires_at BIGINT DEFAULT '0' NOT NULL,
	CONSTRAINT pk_grants PRIMARY KEY (id)
);
INSERT INTO "grants" VALUES('g_6b414d75370c6689a7eabc55','u_6e63522a139b8c0ff45f1196','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"wZdaic64lkXEZJkl3Nmq9OnS29U9nBo5Nq3RURfBcVc","auth_time":1799441781,"device":{"browser_name":"python-httpx2","address":"127.0.0.1","browser_hash":"W0CFSzyhSx1YkCcE"}}','q3mI2E0k1coFSMc3-_lbYaS_V0E3rWBdOrT7i6DFeus','none',NULL,NULL,1,'edT0uqFvqrZhgUU5CpjcCyim6jI_1b9VZodB89eANe8','[]',1799441781,1799441781,1802033781,1802033781);
INSERT INTO "grants" VALUES('g_6b414d762970a6ea27f80432','u_4344eaa041f3b1e21c117f77','https://app.example/client.json','https://notes.example/mcp','["notes:read"]','{"redirect_uri":"https://app.example/callback","code_challenge":"dJRFxFFZBnEojI-LdzZHlPgcmBwE5A22vjt4vQn2qQc","auth_time":1799441782,"device":{"browser_name":"python-httpx2","address":"127.0.0.1","browser_hash":"7VpR0j1ePosMcNNu"}}','9Nh8SkxtoH9BVfgSoFQJEyv5Q7z_fIduoFxYsktMW-M','none',NULL,NULL,2,'GmL-zl3yx8Yv_a7Mhyb5cCQo0E6W-jNRwTIM2CAEHxw','[[1799441782.289103,"Y4tA1cFCiZh7bGeVCFR1fw.7VQLmVJNumJH0ee5"]]',1799441782,1799441782,1802033782,1802033782);
CREATE TABLE installation (
	id BIGINT NOT NULL,
	issuer TEXT NOT NULL,
	master_id TEXT NOT NULL,
	root_secret TEXT NOT NULL,
	longest_ttl BIGINT NOT NULL,
	CONSTRAINT pk_installation PRIMARY KEY (id)
);
INSERT INTO "installation" VALUES(1,'https://auth.example/oauth','mk_aKZ-mV2MVNBC','mk_aKZ-mV2MVNBC.gAAAAABrQU11mVG9OfLX50gu4zYG6oTbMzR9qZ-ASg04qItX5L7e_i5ftx1dxU2ohTrNJtv2sIRCU14lnih1LAvZZTChM0ODmTkPegp2Tj3WwFuUAteJOKOKF22TD3mnI_4qKBvdRz2n',900);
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
	given_auditor BOOLEAN DEFAULT 0 NOT NULL,
	scim_state TEXT,
	disabled_by_scim BOOLEAN DEFAULT 0 NOT NULL,
	CONSTRAINT pk_outsiders PRIMARY KEY (person_id),
	CONSTRAINT uq_outsiders_issuer_tenant_subject UNIQUE (issuer, tenant, subject),
	CONSTRAINT fk_outsiders_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "outsiders" VALUES('u_6e63522a139b8c0ff45f1196','app','','7','{"sub":"7","handle":"dana"}','[]',0,NULL,NULL,NULL,1799441781,0,NULL,0,0,NULL,0);
INSERT INTO "outsiders" VALUES('u_843dcf2f8cdc589f107278f9','https://login.example','','id-erin','{}','["Sales"]',0,NULL,NULL,NULL,0,0,NULL,0,0,'{"email":"erin@acme.example","group_names":["Sales"]}',0);
INSERT INTO "outsiders" VALUES('u_9c73c93eec6409301957cb03','https://login.example','','id-frank','{}','[]',0,NULL,NULL,NULL,0,0,NULL,0,0,'{"is_active":false}',1);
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
INSERT INTO "passkeys" VALUES('xRWxQKV4eP-im6s1LS0pJg','u_2891174a5404a3d94737dbd2','Laptop','pQECAyYgASFYIG2mqUErx1GhtwHnMvU178bHznm+IRoHlJXOQw3mCC9+Ilgg9b5uSBwGUtIZFUF4RAOApsOYDanZmH9Q4gwkZJZdt10=',0,'[]',1799441781,NULL);
CREATE TABLE passwords (
	person_id TEXT NOT NULL,
	hash TEXT NOT NULL,
	CONSTRAINT pk_passwords PRIMARY KEY (person_id),
	CONSTRAINT fk_passwords_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "passwords" VALUES('u_4344eaa041f3b1e21c117f77','$argon2id$v=19$m=19456,t=2,p=1$9UDkTSYENFDcy4IYlz9v2Q$GdwRcuNfyH2nsA9baGYakMJwG3SlNdMQ/8mOy0Fdj4c');
INSERT INTO "passwords" VALUES('u_2891174a5404a3d94737dbd2','$argon2id$v=19$m=19456,t=2,p=1$9UDkTSYENFDcy4IYlz9v2Q$GdwRcuNfyH2nsA9baGYakMJwG3SlNdMQ/8mOy0Fdj4c');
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
	search_text TEXT,
	custom_claims TEXT,
	auditor BOOLEAN DEFAULT 0 NOT NULL,
	CONSTRAINT pk_people PRIMARY KEY (id),
	CONSTRAINT uq_people_username UNIQUE (username)
);
INSERT INTO "people" VALUES('u_6e63522a139b8c0ff45f1196','app:dana','app',NULL,NULL,'[]',0,0,'WSCqWT2Z-rCCCnugpXRN',1799441781,NULL,NULL,'{"plan":{"seats":5},"tenant":"acmé"}',0);
INSERT INTO "people" VALUES('u_4344eaa041f3b1e21c117f77','alice','local',NULL,NULL,'["editors"]',1,0,'_Znpb-el7tPXz9N4Lw4i',1799441781,1799441782,NULL,NULL,0);
INSERT INTO "people" VALUES('u_2891174a5404a3d94737dbd2','bob','local','Bob O''Neill 😀',NULL,'[]',0,0,'PjmDBZZd3u_B2q87EKxY',1799441781,1799441781,'bob bob o''neill 😀',NULL,1);
INSERT INTO "people" VALUES('u_843dcf2f8cdc589f107278f9','acme:erin','acme',NULL,'erin@acme.example','["Sales"]',0,0,'Eg99RitlUwlQNbJsAEJ4',1799441782,NULL,NULL,NULL,0);
INSERT INTO "people" VALUES('u_9c73c93eec6409301957cb03','acme:frank','acme',NULL,NULL,'[]',0,1,'cLZm5XtQg6z7T2CSrt0c',1799441782,NULL,NULL,NULL,0);
CREATE TABLE recovery_codes (
	person_id TEXT NOT NULL,
	digest TEXT NOT NULL,
	CONSTRAINT pk_recovery_codes PRIMARY KEY (person_id, digest),
	CONSTRAINT fk_recovery_codes_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','zW6WT_cSzcoXaOKtaxSOjFcfeJ_pjoFkAQzOK4oj4wQ');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','rVIyynoPcq9TY9g101kbfJ_H8u79ZUBii2z9gLXq56E');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','S_6TXas4E3vpvh6lm3Xyzf_ZF_7RwyTOGuT7ru2OJ4U');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','pQy7jCv60Go926DDFtGCayRy3ovlbox0ybett5YGQR4');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','QJ4_6eLUD7y5Q0SzLP__udEOH0IThr8I-JEbNkx-k9U');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','qP-VEB_BxIv5KYZFesPbXv_pc4np8WEKXUeeuIBQNCc');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','M_DXSvbr44b1Qq3bTjSSwrOLXfDKb9bm2fAIIZ1FwKI');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','R0fcHK7MLeQKaQowkhDRLbD6s9-ZPiYkojok2lj75Ls');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','xB4_NEwK4_4gIj6igZHpMAUk-DBaxmAqzr5Yc4LD_ng');
INSERT INTO "recovery_codes" VALUES('u_2891174a5404a3d94737dbd2','9uklsSjIkKTOEIegBtrybXUAMiK11SiYjWVsJOxL4eI');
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
INSERT INTO "revocations" VALUES(1,'c343553a0862fde0','usAcKYCZICviOUmi2iIH',1799442981);
INSERT INTO "revocations" VALUES(2,'cb06aff9846ea7b7','UDSobk-CaW9iLxgcSJLV',1799442982);
INSERT INTO "revocations" VALUES(3,'7a98a63a795dff93','KGF6cV-hCJD-25-Kl5ko',1799442982);
INSERT INTO "revocations" VALUES(4,'de8657bf427e5e90','vDBlD5J6VWg3kOL8XWVK',1799442982);
CREATE TABLE scim_emails (
	resource_id TEXT NOT NULL,
	email_key TEXT NOT NULL,
	CONSTRAINT pk_scim_emails PRIMARY KEY (resource_id, email_key),
	CONSTRAINT fk_scim_emails_resource_id FOREIGN KEY(resource_id) REFERENCES scim_resources (id) ON DELETE CASCADE
);
INSERT INTO "scim_emails" VALUES('u_843dcf2f8cdc589f107278f9','erin@acme.example');
CREATE TABLE scim_members (
	group_id TEXT NOT NULL,
	member_id TEXT NOT NULL,
	is_removed BOOLEAN NOT NULL,
	CONSTRAINT pk_scim_members PRIMARY KEY (group_id, member_id),
	CONSTRAINT fk_scim_members_group_id FOREIGN KEY(group_id) REFERENCES scim_resources (id) ON DELETE CASCADE,
	CONSTRAINT fk_scim_members_member_id FOREIGN KEY(member_id) REFERENCES scim_resources (id) ON DELETE CASCADE
);
INSERT INTO "scim_members" VALUES('s_139eaf23d5df96086c5225b2','u_843dcf2f8cdc589f107278f9',0);
CREATE TABLE scim_pending_users (
	resource_id TEXT NOT NULL,
	actor TEXT NOT NULL,
	CONSTRAINT pk_scim_pending_users PRIMARY KEY (resource_id),
	CONSTRAINT fk_scim_pending_users_resource_id FOREIGN KEY(resource_id) REFERENCES scim_resources (id) ON DELETE CASCADE
);
INSERT INTO "scim_pending_users" VALUES('u_843dcf2f8cdc589f107278f9','system');
CREATE TABLE scim_resources (
	id TEXT NOT NULL,
	collection TEXT NOT NULL,
	name_key TEXT NOT NULL,
	external_id TEXT,
	person_id TEXT,
	attributes TEXT NOT NULL,
	created_at BIGINT NOT NULL,
	modified_at BIGINT NOT NULL,
	CONSTRAINT pk_scim_resources PRIMARY KEY (id),
	CONSTRAINT uq_scim_resources_collection_name_key UNIQUE (collection, name_key),
	CONSTRAINT uq_scim_resources_person_id UNIQUE (person_id),
	CONSTRAINT fk_scim_resources_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "scim_resources" VALUES('u_843dcf2f8cdc589f107278f9','User https://login.example ','erin@acme.example','id-erin','u_843dcf2f8cdc589f107278f9','{"externalId":"id-erin","userName":"erin@acme.example","emails":[{"value":"erin@acme.example"}]}',1799441782,1799441782);
INSERT INTO "scim_resources" VALUES('s_139eaf23d5df96086c5225b2','Group https://login.example ','sales',NULL,NULL,'{"displayName":"Sales"}',1799441782,1799441782);
INSERT INTO "scim_resources" VALUES('u_9c73c93eec6409301957cb03','User https://login.example ','frank@acme.example','id-frank','u_9c73c93eec6409301957cb03','{"externalId":"id-frank","userName":"frank@acme.example","active":false}',1799441782,1799441782);
CREATE TABLE sessions (
	digest TEXT NOT NULL,
	person_id TEXT NOT NULL,
	method TEXT NOT NULL,
	purpose TEXT NOT NULL,
	address TEXT,
	auth_time BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	browser_name TEXT,
	system_name TEXT,
	started_at BIGINT,
	CONSTRAINT pk_sessions PRIMARY KEY (digest),
	CONSTRAINT fk_sessions_person_id FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);
INSERT INTO "sessions" VALUES('EjGujM3m2u41sScAtDPmQr8yMEwAJsu96_sj95v6vQQ','u_2891174a5404a3d94737dbd2','totp','RBuyJsXejiGDuMzj4JKOdwZmBc3ZyBC5rw7uAyZe3gE','192.0.2.1',1799441781,1799484981,'python-httpx2',NULL,1799441781);
INSERT INTO "sessions" VALUES('2OLz8tlA3ChvVJ0bP-CeUxa06H2mCtlVs86Z9ihICdo','u_4344eaa041f3b1e21c117f77','password','ZuxH5w_L36m40IY5Mq5ILXYmv3J2rIUQzKHUhkSzPOA','192.0.2.1',1799441782,1799484982,'python-httpx2',NULL,1799441782);
INSERT INTO "sessions" VALUES('-ivVzYba322ZN0SUO3wLhAJgjcKjefhBv_ZGKamPR3Q','u_4344eaa041f3b1e21c117f77','password','0k0TRMbemret3OWAQaS2nMiCX8G-xtuLHkGJZTn1m_U','127.0.0.1',1799441782,1799484982,'python-httpx2',NULL,1799441782);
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
INSERT INTO "signing_keys" VALUES('5c008ce7d232730a','ES256','active','{"crv":"P-256","x":"7HD-O7h8zvEwD3xuuSAbdwaMb--M3vud-2TIvCT5GCQ","y":"R5gz0bqjp8Ti7sWHgTb70VYVDV5QITPPNTk3UaPxrec","kty":"EC","kid":"5c008ce7d232730a","alg":"ES256","use":"sig"}','mk_aKZ-mV2MVNBC.gAAAAABrQU11qqjxHpItYpaJUpyo6qUUt8llPVFszIlbLZtDxILF0am0WcFcCNFgAC9otsbNZe_lL0dZacliY0sgPcA9tmtRg1XkxZeGcVDvbz0lgf8_eawHmtPFlqwK-dGC5zI-3X7uRe6EJ9JEqtkWeB5zP4fErSi2SoUwvEGWUsUIE68D_SswTN5G6-AA7fISmFNJET7aewgqTtTAcKq7sLsuTLRGZ0xqhO6DOL97F5ywXXgzXw9WhyQoi0RphKgoUGZwX7wKla3PXKXD8LIfCLWSAeemb9AysCkxGirDW66j9H2ZgzIFmiv-9dE8Mzuyos8hyR0SfYFxe41nLwSQ4914E2BgDdbF8mbE4E0Xqt8_UOZ1HCYM0BHjYEJ0dbMaItsUGpIqijHJAKCuGMREgwcNx6pADA==',1799441781,1799441781,NULL);
INSERT INTO "signing_keys" VALUES('7e93c204499359c3','ES256','next','{"crv":"P-256","x":"siW4pgEB2bD24XWp1NzvrOLfqAxSh6BCc2KDI4rD9zs","y":"27ADNtoOMmsMKTJmqWDNIdtcLCmJTDuVY1rQEj5Qhxs","kty":"EC","kid":"7e93c204499359c3","alg":"ES256","use":"sig"}','mk_aKZ-mV2MVNBC.gAAAAABrQU11BfVsvNwumJmYmSmd5SZ1gMGYSPDhdUNYeP8QPbnXPnaMdnbtLvF8uWARhAz5UVJ38P6aZcjoEw7eYKwRLoZdCOfCdr7bY0j45dsI072MX7ck8cE4IhSw264Fu3HmreBg6EjUZu3ZGh55AJWRzkDagRoee7NIQhFORV13KBLT10jFYXevC4DYmZ-Fy8g-EcUIdjp4JKCRaXPsUO-yH8UOW1D8F2dubMXAWZ_LKC2PThcSnz1wn0CaYgu_CadKEAwkCuKq5pGFV_1T6A__62jhH4RQa01LO1rZWpS0g96Z3ZUp6ZfR_7PfakU7_TA6rdg5AJAaxWoEh945LFZIdo-tWiyuCqY2Q60BzKrhTKGy1r7Y36k-zvZ07-dpNYkkVDCwr-0FH1I90soHH9NJNJsCFg==',1799441781,NULL,NULL);
CREATE TABLE throttles (
	"key" TEXT NOT NULL,
	attempts BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_throttles PRIMARY KEY ("key")
);
INSERT INTO "throttles" VALUES('OumBHTvvwfUgVJI6nzOm6ChtIaAQuGyd7Jtr7dAAsEM',1,1799442081);
INSERT INTO "throttles" VALUES('Pgh-UGjxN57YEgw5zCcsBsHS-YVqVxY1i62_Gx9xsRY',1,1799442081);
INSERT INTO "throttles" VALUES('6HdQM-A9PVhRoCa-6OKvg6L3INcNjJgTjXSeW_GNNmo',1,1799445381);
INSERT INTO "throttles" VALUES('3XcZJs7hE702nC6ZNkgMK9A6Q9l_Zn8hedPPoJ9ZGCg',1,1799442081);
INSERT INTO "throttles" VALUES('revoked:u_4344eaa041f3b1e21c117f77',1,1799442982);
INSERT INTO "throttles" VALUES('revoked:holderu3riENR_KZjtjKBGbEXa',1,1799442982);
CREATE TABLE tickets (
	id TEXT NOT NULL,
	kind TEXT NOT NULL,
	person_id TEXT,
	payload TEXT NOT NULL,
	expires_at BIGINT NOT NULL,
	CONSTRAINT pk_tickets PRIMARY KEY (id)
);
INSERT INTO "tickets" VALUES('applied_settings','state',NULL,'{"permission_ids":[[["access","https://notes.example/mcp","notes:read",""],"JHnHZBRa"],[["access","https://notes.example/mcp","notes:write",""],"FM3nQrbd"],[["access","https://notes.example/mcp","",""],"jwa7APTH"],[["access","https://notes.example/mcp","notes:admin",""],"zWXstdnC"],[["access","https://notes.example/mcp","notes:read","*"],"UiLDsLDy"],[["access","https://files.example/mcp","files:read",""],"bDdCwbdh"],[["access","https://files.example/mcp","files:read","*"],"0ctPmUWI"],[["access","https://notes.example/mcp","notes:write","*"],"qxba6dEc"],[["access","https://notes.example/mcp","","*"],"xG1y90mJ"],[["access","https://notes.example/mcp","notes:admin","editors"],"LvTM77-h"],[["access","https://files.example/mcp","",""],"WylmiJGq"],[["access","https://files.example/mcp","","*"],"TNj3LiiC"],[["connection","search","VaU1gTl0lip32tr8mKa555z5dUumCctmKmOtMWaljRk","https://notes.example/mcp"],"AT_F-l5Z"],[["connection","vendor","Cr7rUr7qYQdTNi9_kH8ivLgf8X5tE65pO7voUZJRQvU","https://notes.example/mcp"],"maawBHe8"],[["local_accounts"],"WfgO3c5i"],[["access","https://mcp.example/wiki","","editors"],"IsLEZFoN"],[["access","https://mcp.example/all","",""],"8q-O8k6f"],[["access","https://mcp.example/peer","",""],"g-c1_5wc"],[["access","https://mcp.example/wiki","",""],"rgupVrvh"],[["access","https://mcp.example/peer","","*"],"lcuk8vy9"],[["access","https://mcp.example/all","","*"],"EqMSOhkJ"]],"shared_id":"ydzC8peE","admission":{"trust":"any","allow":[],"deny":[],"redirect_schemes":[]},"pinned_client_ids":["https://app.example/client.json"]}',1099511627776);
INSERT INTO "tickets" VALUES('pinned_fields','state',NULL,'{"by_client_id":{"https://app.example/client.json":{"client_name":"Example App","redirect_uris":["https://app.example/callback","http://127.0.0.1/callback","http://127.0.0.1/cimd/callback"],"grant_types":["authorization_code","refresh_token"],"token_endpoint_auth_methods_supported":["none"]}}}',1099511627776);
INSERT INTO "tickets" VALUES('iKJbEMagcul4F4c1gUl8KewD2qCngCa5_DDGtRpni_s','form',NULL,'{"state":"completed","updated_at":1799441781,"is_redirect":true}',1802033781);
INSERT INTO "tickets" VALUES('dfiBgg5kHqySWfYx9f9bz0KXFBQwefJpi9zq_G3zZT0','form_result',NULL,'{"ciphertext":"gAAAAABrQU11ZEJngl97sPH_E2FM0HAdG2a8sOTRO1-Y6raCPtPWCs2wTSEXxeJC__cnkK_bz3jg97VsvChbWsF50oKMDzNTxpInVlKUslBsDxNUWVJIj0K-PtBQy3yNTi2uVcl2EGOfrmRq-laQIz7yPhxkJ-fPECBowh5brhgrs30azllJJ1sd-4SySWg1VcjCifoLecK29vCCw2ZuKhXy-mj-TM0UtZ9beC22sCe7U-tNoUFaK9931G0AuDxlcq9Ktiw2ZbWkzP522y7DV96IAypw25_EweoEfb87O57nOPfKxzMkqV3MMP2ain31vc3r9T3nAq1roLy77qrztq8ia8IFrR7umKIee2MBbW4teMBKX8nOpAYIOjRpkVImeKfCohuDp6N97IxWd-g6t63azPYyHF5PuiGQHMmRuul0Rz_tBiuVrAy9XJzfjzKdf-Uyp8kTZp6qQCcUlnS9uVuoc0I4SxFLuEb_P0iJTzw27JIjTmV25eZB1YfeRrtDpvQ72hmGST0V"}',1799442081);
INSERT INTO "tickets" VALUES('-OqI8pf2sJMLucCFAI_dDgNwX1z2MP4PTWv3p89QmEg','form',NULL,'{"state":"completed","updated_at":1799441781,"is_redirect":true}',1802033781);
INSERT INTO "tickets" VALUES('EBMP2SstRlsejqm_vQB1NUERJiiPpWAI2ih-vlhJ4Qk','form_result',NULL,'{"ciphertext":"gAAAAABrQU11IpaRsm9aSw6tcaOzlHb6wPwJec1l_j8aJpGYpDSyJU2_BTmpu0ALuOq2iuv-tuwj1hfAD9Yt1JDppvSUDv721S_N8WC4JmeaipO_qG9B5fWTvUCvlG-USRLBUoBm5H_DVrEYJMVZXrPdMfI22wmQHO1j6QXpUetidR_rmPCOe4EdYh65gOEW8AWOifKyXDXCbQzeiqEnq_XLgadN6ONrdp9eklk1eM-y-mCRhom94AWKstR1giKq4uCbVALpcTSoJDNI0MRnxzbS4L7OSTWUPq4Bb9ef64GYdatqjuFSZwWJF3ZYmuAskk8LUAwFJb7cx_vybCIUtr8d-NzsGfxk-DfFVESOFr3nTipd1ZaVlJKg6TQCWao0uVQxZqw0ILwqpANKzhYCxtqV8BB6roTz5rwe3TXwMNtuyNe1B3-wBZBNyfN-KlYSaI-khSUdd38KOM9OmVUoggb0Ihz1u_pFoaSlZnQHuc0tgnR3ZHeDz9Y2NQFbaUgj-nbUryrCTC4PbEH79GzJ73IGjkn9qXfT4bvEO9taA2xEoGYv8QQKWj4fK6cIFyw8KNqpUMgnvCGhi9nDEeWVBCOiFxYyQThyFg=="}',1799442081);
INSERT INTO "tickets" VALUES('t0dR6bSmB_0ugfvdBbzbP89Pvs9tH6v73jkKmEH18fg','form',NULL,'{"state":"completed","updated_at":1799441781,"is_redirect":false}',1802033781);
INSERT INTO "tickets" VALUES('-cKKPfgxZFKAjByDrpF_Rkna3reKV6xzcH6jJiaHdHU','known_browser','u_2891174a5404a3d94737dbd2','{}',1814993781);
INSERT INTO "tickets" VALUES('6_zXG_NcfrrBmMkF5dVpL-xDuZmwuTycnashjV4udP0','form',NULL,'{"state":"completed","updated_at":1799441781,"is_redirect":true}',1802033781);
INSERT INTO "tickets" VALUES('xb1CaXYPbzU2KOSsjtrtnUqVEfWuICBy4HiPXYju_rk','challenge',NULL,'{}',1799443641);
INSERT INTO "tickets" VALUES('kRsMAUvHhKgnTjJKQilXdTwrUhCBBPqCOgnpBXEH8sw','form',NULL,'{"state":"completed","updated_at":1799441782,"is_redirect":true}',1802033782);
INSERT INTO "tickets" VALUES('X1cCebPz2LjGJKaCRxmo_kco8lM8UT0ZpivlPYMGRS4','known_browser','u_4344eaa041f3b1e21c117f77','{}',1814993782);
INSERT INTO "tickets" VALUES('T3dchy1YyfuPLpTW1KiDcWzUKDEdpdoun-h_0zg3sDw','form_result',NULL,'{"ciphertext":"gAAAAABrQU12GkyR1qqmVylBe3GbsFU1zYu4NgG56vuWu4OMz6OE2L-qb7DIrgSYyEms6lBMcU8a73ngbVtnzqreXMTrjC__JR5iwFj0jRVUDPa9ThoPtulbps-f8TUYvEmq1UNnFvBnHq1FuBnL9X3X63zzlHEkXyKan0rjfhiqh7o02FSlB69OkCQKaBosGuAAvW1al9vcYM10Qo788dj9UgoaFvFaDFKWpJbjVM5Pi2scaC5JxOPOSLs6bEj2SCsZ3ZuzrEUg5nf_Nb_AcsdCssRL-m0N1dda5zjaT5mC6Te140IQK0hQFtIdA-UNAIw3KDyHsB3AzjprmXm-kyKV-z9BjMvRr4-Ib1BQI6b9Pbl_v2p5UGUIJIeLYXmVwJflOu7L4L48MAsIiMgccFgRPp7urhPvRNbQ2BVCo8vLFYiGPOZofzyeya_k3OjD1HC5UcKFDAMAGv84W3Wv-jjSQLNt9OCIRK5npNUqlzAJPihGmqI925EP9sca6fCZmLGthF4IDoreVBPQcvfvkTpnnhEn_uQs-HsEwh_I1znqxqEl-dmbjuqt0MKftDMPSHuH87Soeaep-UFjvfbQJpS507uOWZBSvh_Hef2amvp_0rAcjH-K2-0="}',1799442082);
INSERT INTO "tickets" VALUES('Xl7bG_twSzB0TH6UMGaSjpDqzl9T8tsyJsfFkhiHlkU','form',NULL,'{"state":"completed","updated_at":1799441782,"is_redirect":true}',1802033782);
INSERT INTO "tickets" VALUES('Ybp99qeOF0b-tETMMOHxjKJPHbEcnhYfWrUqCmnKws4','form',NULL,'{"state":"completed","updated_at":1799441782,"is_redirect":true}',1802033782);
INSERT INTO "tickets" VALUES('EHhxY9MFnPR94_S7WQGKK16Dq39PkOlys7iJnrBQiUE','known_browser','u_4344eaa041f3b1e21c117f77','{}',1814993782);
INSERT INTO "tickets" VALUES('1myRjG3aPdVTh10iCdi3mU9rypEvrhY2bM_PRg1cmso','form_result',NULL,'{"ciphertext":"gAAAAABrQU12wPGa-SFt0gsuK_OHQrry0fXWR5E7m-sAppJkUAThk4EFsoYS_tjCXcSfGRXBCNPBa4j1d1uIwqJSO8uTOeXCU4VXvAmztpwws-NQ5mu88T_tYBIZdrUOWShBve5alHlGdFrGOqz_zNrw0IcMErOl9wQF9upNKSvFIvsEuoWqaB6rQnd3X8uA_XTgxkI7tF7yl14Y98WXgJdo-1If7C2KUI3QZ0ji_sfiAt6GNV8U9961HxZSP7zt-XUCDCRYOFMQo7mqla0SjpNPZS3wv5PvcQPqc9puc682Pwp8Jn1fv5-wirKR77sudMGuXAKEKIk0wZXDxhikSOOYLaHNp4NAtV24Pyor7Lc0IFguXGtiVU85RDZlLq40HkvsjG27CNAD00c2-BXU1xdbAqUbXK2FY_7wT4jubjJ2qp2BbQ4-CFdjO1fs0pK44LiK6BfiS9fP2nPUDeU5NrlphKu0ImBumitccVFsdBktKiWoys8_ui4="}',1799442082);
INSERT INTO "tickets" VALUES('p6_JBxf19tB6X3E8d3_AWtxEI3Uatqx1bRx37khXnJ4','form',NULL,'{"state":"completed","updated_at":1799441782,"is_redirect":true}',1802033782);
INSERT INTO "tickets" VALUES('QM8-51iMhrPvy_s-EoVqnm6xHLwiHSkUtwqkGyGBBuU','form',NULL,'{"state":"completed","updated_at":1799441782,"is_redirect":true}',1802033782);
INSERT INTO "tickets" VALUES('-zvAwYrUcaEYmk3znGYQeH13TPyXVR0VnqjHrjEcGKo','form',NULL,'{"state":"completed","updated_at":1799441782,"is_redirect":true}',1802033782);
INSERT INTO "tickets" VALUES('inventory:4XbFRhdn_Gec-7JnkfhqO3gKNi0bKGvMyHeYzv51xO0','state',NULL,'{"state":{"name":null,"transport":"stdio","health":"healthy","error":null,"protocol_revision":"2025-11-25","tool_count":2,"hidden_tool_count":null,"has_hidden_instructions":null},"reported_at":1799441782.3766265,"checked_at":1799441782.3766265,"last_seen_at":1799441782.3766265}',1807217782);
INSERT INTO "tickets" VALUES('l-Ve0hxjv-hXxuGk1sqVmatqQGxYVkmU8-F3XEu1-tA','idempotency',NULL,'{"ciphertext":"gAAAAABrQU12eKuprAbZlTZDUwooowMP0hKb06nRK2Bqijnm9gIMRnwIzYWpJmYSQvEJJJBW7iN9fa3XfTnM3ZQFGnZJ2pOkdW8gawln3jtmLaEgGxs2ziwUNMOTtGWjhaeloOxyWWpgCzpMr7JF36Qi6GTjO4Dvl87TxoMpmhl7kLRnLqYGKY9aPj0qvEz4rhX_IdqiGNRSMR9hkvfSdQ9goTQ8HhKx4lA-h9hTwrgaqIIxfbbXrk2BTKibG6yqQo6nbyJu9rt0EFuBX3ObBlUNNptcz9-lwg==","created_at":1799441782}',1799528182);
CREATE INDEX ix_activity_reports_received_at ON activity_reports (received_at);
CREATE INDEX ix_activity_callers_subject ON activity_callers (subject);
CREATE INDEX ix_activity_callers_client_id ON activity_callers (client_id);
CREATE INDEX ix_activity_callers_username ON activity_callers (username);
CREATE INDEX ix_activity_callers_grant_id ON activity_callers (grant_id);
CREATE INDEX ix_activity_operations_name ON activity_operations (name);
CREATE INDEX ix_activity_operations_resource ON activity_operations (resource);
CREATE INDEX ix_activity_calls_operation ON activity_calls (segment_id, operation_id, caller_id, result);
CREATE INDEX ix_activity_calls_caller ON activity_calls (segment_id, caller_id, operation_id, result);
CREATE INDEX ix_activity_summaries_end_day ON activity_summaries (end_day);
CREATE INDEX ix_people_admin ON people (admin);
CREATE INDEX ix_clients_created_at_id ON clients (created_at, id);
CREATE INDEX ix_clients_expires_at ON clients (expires_at);
CREATE INDEX ix_clients_kind_created_at_id ON clients (kind, created_at, id);
CREATE INDEX ix_grants_client_id_created_at_id ON grants (client_id, created_at, id);
CREATE INDEX ix_grants_person_id_created_at_id ON grants (person_id, created_at, id);
CREATE INDEX ix_grants_created_at_id ON grants (created_at, id);
CREATE INDEX ix_audit_event_id ON audit (event, id);
CREATE INDEX ix_audit_at ON audit (at);
CREATE INDEX ix_audit_person_id_id ON audit (person_id, id);
CREATE INDEX ix_audit_client_id_id ON audit (client_id, id);
CREATE INDEX ix_tickets_expires_at ON tickets (expires_at);
CREATE INDEX ix_tickets_person_id ON tickets (person_id);
CREATE INDEX ix_throttles_expires_at ON throttles (expires_at);
CREATE INDEX ix_revocations_mark ON revocations (mark);
CREATE INDEX ix_revocations_expires_at ON revocations (expires_at);
CREATE INDEX ix_approvals_approver_id ON approvals (approver_id);
CREATE INDEX ix_approvals_expires_at ON approvals (expires_at);
CREATE INDEX ix_approvals_call_digest ON approvals (call_digest);
CREATE INDEX ix_approvals_subject ON approvals (subject);
CREATE INDEX ix_approvals_approver_group ON approvals (approver_group);
CREATE INDEX ix_approval_dependencies_revocation_id ON approval_dependencies (revocation_id);
CREATE INDEX ix_approval_dependencies_expires_at ON approval_dependencies (expires_at);
CREATE INDEX ix_connection_agreements_expires_at ON connection_agreements (expires_at);
CREATE INDEX ix_connection_agreements_user_id ON connection_agreements (user_id);
CREATE INDEX ix_connection_agreements_client_id ON connection_agreements (client_id);
CREATE INDEX ix_consents_client_id ON consents (client_id);
CREATE INDEX ix_consents_expires_at ON consents (expires_at);
CREATE INDEX ix_scim_resources_external_id ON scim_resources (external_id);
CREATE INDEX ix_scim_resources_collection_id ON scim_resources (collection, id);
CREATE INDEX ix_outsiders_rules ON outsiders (rules);
CREATE INDEX ix_sessions_person_id ON sessions (person_id);
CREATE INDEX ix_sessions_expires_at ON sessions (expires_at);
CREATE INDEX ix_passkeys_person_id ON passkeys (person_id);
CREATE INDEX ix_scim_emails_email_key ON scim_emails (email_key);
CREATE INDEX ix_scim_members_member_id ON scim_members (member_id);
CREATE INDEX ix_grants_min_expires_at ON grants (min_expires_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('audit',42);
COMMIT;
