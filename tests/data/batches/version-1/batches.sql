-- A dump of the batches.db that version 1 wrote. Never edit it.
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE files (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER
) STRICT;
INSERT INTO "files" VALUES(1,'file-18f47f8781924c957977fbcf49b3cff9','ann','"in.jsonl"','batch',196,1798202371,NULL);
INSERT INTO "files" VALUES(2,'file-18f47f87842eb2ddd4cd1e9e47b2d37f','ann','"batch_18f47f87821d8ecaab881b48f254418d_output.jsonl"','batch_output',446,1798202371,NULL);
INSERT INTO "files" VALUES(3,'file-18f47f8784e7f1a7406c57ff47e6efc0','ann','"in.jsonl"','batch',294,1798202371,NULL);
INSERT INTO "files" VALUES(4,'file-18f47f8787c2e866c4701199fb758c05','ann','"in.jsonl"','batch',98,1798202371,NULL);
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    completion_window TEXT NOT NULL,
    model TEXT NOT NULL,
    metadata TEXT NOT NULL,
    output_seconds INTEGER,
    status TEXT NOT NULL DEFAULT 'validating',
    errors TEXT NOT NULL DEFAULT 'null',
    output_file_id TEXT,
    error_file_id TEXT,
    total INTEGER, -- null until the input has been read
    completed INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    input_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    reasoning_tokens INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    in_progress_at INTEGER,
    finalizing_at INTEGER,
    completed_at INTEGER,
    failed_at INTEGER,
    expired_at INTEGER,
    cancelling_at INTEGER,
    cancelled_at INTEGER
) STRICT;
INSERT INTO "jobs" VALUES(1,'batch_18f47f87821d8ecaab881b48f254418d','ann','file-18f47f8781924c957977fbcf49b3cff9','/v1/completions','24h','mini','{"left": "completed"}',NULL,'completed','null','file-18f47f87842eb2ddd4cd1e9e47b2d37f',NULL,2,2,0,6,0,4,0,1798202371,1798288771,1798202371,1798202371,1798202371,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(2,'batch_18f47f87856b78c3ed01116cd680be6d','ann','file-18f47f8784e7f1a7406c57ff47e6efc0','/v1/completions','24h','mini','{"left": "in_progress"}',NULL,'in_progress','null',NULL,NULL,3,1,0,3,0,2,0,1798202371,1798288771,1798202371,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(3,'batch_18f47f8787f32d65e0a12644d2d3d933','ann','file-18f47f8787c2e866c4701199fb758c05','/v1/completions','24h','mini','{"left": "validating"}',NULL,'validating','null',NULL,NULL,NULL,0,0,0,0,0,0,1798202371,1798288771,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE lines (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    custom_id TEXT NOT NULL,
    url TEXT NOT NULL,
    places INTEGER NOT NULL,
    sort_key BLOB NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (job, number),
    UNIQUE (job, custom_id)
) STRICT;
INSERT INTO "lines" VALUES(2,2,'"n1"','/v1/completions',1,X'2C84',X'7B2270726F6D7074223A226465662066312878293A227D');
INSERT INTO "lines" VALUES(2,3,'"n2"','/v1/completions',1,X'3619',X'7B2270726F6D7074223A226465662066322878293A227D');
CREATE TABLE results (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    succeeded INTEGER NOT NULL,
    line BLOB NOT NULL,
    UNIQUE (job, number)
) STRICT;
INSERT INTO "results" VALUES(2,1,1,X'7B226964223A2262617463685F7265715F3164306335313165646563373434333862646336323366663661653238373534222C22637573746F6D5F6964223A226E30222C22726573706F6E7365223A7B227374617475735F636F6465223A3230302C22726571756573745F6964223A227265712D31222C22626F6479223A7B22676F74223A7B2270726F6D7074223A226465662066302878293A227D2C227573616765223A7B2270726F6D70745F746F6B656E73223A332C22636F6D706C6574696F6E5F746F6B656E73223A327D7D7D2C226572726F72223A6E756C6C7D0A');
CREATE INDEX files_by_owner ON files (owner, id);
CREATE INDEX files_by_expiry ON files (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX jobs_by_owner ON jobs (owner, id);
CREATE INDEX jobs_unread ON jobs (input_file_id) WHERE total IS NULL;
CREATE INDEX lines_by_prefix ON lines (job, sort_key, number, places);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('files',4);
INSERT INTO "sqlite_sequence" VALUES('jobs',3);
COMMIT;
