BEGIN TRANSACTION;
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('80d06e7f-ea85-4643-ac03-46638cb536a7','1',1798599074000,1798599074000,'stoker-fleet');
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',1,'_stage','gAROLg==',NULL,NULL,1798599076679,1798599080976,'py_pickle','stoker-fleet',1798599080000);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',2,'_stage','gAROLg==',NULL,NULL,1798599081265,1798599084735,'py_pickle','stoker-fleet',1798599084000);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',3,'_stage','gAROLg==',NULL,NULL,1798599084758,1798599084851,'py_pickle','stoker-fleet',1798599084000);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',4,'_stage','gAROLg==',NULL,NULL,1798599084873,1798599089676,'py_pickle','stoker-fleet',1798599089000);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',5,'_stage','gAROLg==',NULL,NULL,1798599089724,1798599090476,'py_pickle','stoker-fleet',1798599090000);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',6,'_stage','gAROLg==',NULL,NULL,1798599090489,1798599091153,'py_pickle','stoker-fleet',1798599091000);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',7,'_stage','gAROLg==',NULL,NULL,1798599091184,1798599091840,'py_pickle','stoker-fleet',1798599091000);
INSERT INTO "operation_outputs" VALUES('plain_v1.13d9b5bc/1/1',8,'_finish','gAROLg==',NULL,NULL,1798599091877,1798599091926,'py_pickle','stoker-fleet',1798599091000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',1,'_stage','gAROLg==',NULL,NULL,1798599092424,1798599095096,'py_pickle','stoker-fleet',1798599095000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',2,'_stage','gAROLg==',NULL,NULL,1798599095113,1798599097829,'py_pickle','stoker-fleet',1798599097000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',3,'_stage','gAROLg==',NULL,NULL,1798599097862,1798599097985,'py_pickle','stoker-fleet',1798599097000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',4,'_stage','gAROLg==',NULL,NULL,1798599098009,1798599100969,'py_pickle','stoker-fleet',1798599100000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',5,'_stage','gAROLg==',NULL,NULL,1798599101002,1798599101916,'py_pickle','stoker-fleet',1798599101000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',6,'_stage','gAROLg==',NULL,NULL,1798599101929,1798599103036,'py_pickle','stoker-fleet',1798599103000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',7,'_stage','gAROLg==',NULL,NULL,1798599103046,1798599103965,'py_pickle','stoker-fleet',1798599103000);
INSERT INTO "operation_outputs" VALUES('tuned_v1.29a14ef3/1/1',8,'_finish','gAROLg==',NULL,NULL,1798599103986,1798599104007,'py_pickle','stoker-fleet',1798599104000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',1,'_stage','gAROLg==',NULL,NULL,1798599104636,1798599107284,'py_pickle','stoker-fleet',1798599107000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',2,'_stage','gAROLg==',NULL,NULL,1798599107301,1798599110276,'py_pickle','stoker-fleet',1798599110000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',3,'_stage','gAROLg==',NULL,NULL,1798599110296,1798599110340,'py_pickle','stoker-fleet',1798599110000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',4,'_stage','gAROLg==',NULL,NULL,1798599110365,1798599112976,'py_pickle','stoker-fleet',1798599112000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',5,'_stage','gAROLg==',NULL,NULL,1798599113012,1798599113688,'py_pickle','stoker-fleet',1798599113000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',6,'_stage','gAROLg==',NULL,NULL,1798599113708,1798599114188,'py_pickle','stoker-fleet',1798599114000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',7,'_stage','gAROLg==',NULL,NULL,1798599114201,1798599114615,'py_pickle','stoker-fleet',1798599114000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/1/1',8,'_finish','gAROLg==',NULL,NULL,1798599114641,1798599114649,'py_pickle','stoker-fleet',1798599114000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',1,'_stage','gAROLg==',NULL,NULL,1798599115708,1798599118696,'py_pickle','stoker-fleet',1798599118000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',2,'_stage','gAROLg==',NULL,NULL,1798599118733,1798599118804,'py_pickle','stoker-fleet',1798599118000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',3,'_stage','gAROLg==',NULL,NULL,1798599118849,1798599119080,'py_pickle','stoker-fleet',1798599119000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',4,'_stage','gAROLg==',NULL,NULL,1798599119112,1798599123195,'py_pickle','stoker-fleet',1798599123000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',5,'_stage','gAROLg==',NULL,NULL,1798599123230,1798599124816,'py_pickle','stoker-fleet',1798599124000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',6,'_stage','gAROLg==',NULL,NULL,1798599124838,1798599126353,'py_pickle','stoker-fleet',1798599126000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',7,'_stage','gAROLg==',NULL,NULL,1798599126387,1798599127692,'py_pickle','stoker-fleet',1798599127000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/1/1',8,'_finish','gAROLg==',NULL,NULL,1798599127721,1798599127746,'py_pickle','stoker-fleet',1798599127000);
INSERT INTO "operation_outputs" VALUES('failed_v1.a72a4d40/1/1',1,'_stage','gASVVgAAAAAAAACMUnZhbGlkYXRlOiBtYXhfaW5wdXRfdG9rZW5zIGFuZCBtYXhfb3V0cHV0X3Rva2VucyBjb21lIHRvIDQxNjA7IHRoZSBjb250ZXh0IGlzIDIwNDiULg==',NULL,NULL,1798599127956,1798599131892,'py_pickle','stoker-fleet',1798599131000);
INSERT INTO "operation_outputs" VALUES('failed_v1.a72a4d40/1/1',2,'_stage','gAROLg==',NULL,NULL,1798599131932,1798599131989,'py_pickle','stoker-fleet',1798599131000);
INSERT INTO "operation_outputs" VALUES('failed_v1.a72a4d40/1/1',3,'_stage','gAROLg==',NULL,NULL,1798599132014,1798599132102,'py_pickle','stoker-fleet',1798599132000);
INSERT INTO "operation_outputs" VALUES('failed_v1.a72a4d40/1/1',4,'_finish','gAROLg==',NULL,NULL,1798599132122,1798599132147,'py_pickle','stoker-fleet',1798599132000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/2/1',1,'_stage','gAROLg==',NULL,NULL,1798599133294,1798599133509,'py_pickle','stoker-fleet',1798599133000);
INSERT INTO "operation_outputs" VALUES('resting_v1.0b95a2ec/2/1',2,'_finish','gAROLg==',NULL,NULL,1798599133526,1798599133543,'py_pickle','stoker-fleet',1798599133000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/2/1',1,'_stage','gAROLg==',NULL,NULL,1798599133644,1798599133880,'py_pickle','stoker-fleet',1798599133000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/2/1',2,'_stage','gAROLg==',NULL,NULL,1798599133924,1798599134032,'py_pickle','stoker-fleet',1798599134000);
INSERT INTO "operation_outputs" VALUES('gone_v1.fda58049/2/1',3,'_finish','gAROLg==',NULL,NULL,1798599134072,1798599134088,'py_pickle','stoker-fleet',1798599134000);
INSERT INTO "operation_outputs" VALUES('pending_v1.e3a8d6b3/1/1',1,'_stage','gAROLg==',NULL,NULL,1798599134259,1798599137260,'py_pickle','stoker-fleet',1798599137000);
INSERT INTO "operation_outputs" VALUES('pending_v1.e3a8d6b3/1/1',2,'_stage','gAROLg==',NULL,NULL,1798599137289,1798599139475,'py_pickle','stoker-fleet',1798599139000);
INSERT INTO "operation_outputs" VALUES('pending_v1.e3a8d6b3/1/1',3,'_stage','gAROLg==',NULL,NULL,1798599139492,1798599139528,'py_pickle','stoker-fleet',1798599139000);
INSERT INTO "operation_outputs" VALUES('pending_v1.e3a8d6b3/1/1',4,'_stage','gAROLg==',NULL,NULL,1798599139548,1798599141564,'py_pickle','stoker-fleet',1798599141000);
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('C0B9483E82D847A564D157BDB029123A','releases',NULL,1,NULL,NULL,1,0,1.0,1798599074000,1798599074425,'stoker-fleet',NULL,NULL,NULL,NULL);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('plain_v1.13d9b5bc/1/1','gASVMAAAAAAAAAB9lCiMBGFyZ3OUjAhwbGFpbl92MZRLAYwHcmVsZWFzZZSHlIwGa3dhcmdzlH2UdS4=',1798599076000);
INSERT INTO "workflow_input" VALUES('tuned_v1.29a14ef3/1/1','gASVMAAAAAAAAAB9lCiMBGFyZ3OUjAh0dW5lZF92MZRLAYwHcmVsZWFzZZSHlIwGa3dhcmdzlH2UdS4=',1798599076000);
INSERT INTO "workflow_input" VALUES('resting_v1.0b95a2ec/1/1','gASVMgAAAAAAAAB9lCiMBGFyZ3OUjApyZXN0aW5nX3YxlEsBjAdyZWxlYXNllIeUjAZrd2FyZ3OUfZR1Lg==',1798599076000);
INSERT INTO "workflow_input" VALUES('gone_v1.fda58049/1/1','gASVLwAAAAAAAAB9lCiMBGFyZ3OUjAdnb25lX3YxlEsBjAdyZWxlYXNllIeUjAZrd2FyZ3OUfZR1Lg==',1798599077000);
INSERT INTO "workflow_input" VALUES('failed_v1.a72a4d40/1/1','gASVMQAAAAAAAAB9lCiMBGFyZ3OUjAlmYWlsZWRfdjGUSwGMB3JlbGVhc2WUh5SMBmt3YXJnc5R9lHUu',1798599077000);
INSERT INTO "workflow_input" VALUES('resting_v1.0b95a2ec/2/1','gASVNQAAAAAAAAB9lCiMBGFyZ3OUjApyZXN0aW5nX3YxlEsCjApkZWFjdGl2YXRllIeUjAZrd2FyZ3OUfZR1Lg==',1798599133000);
INSERT INTO "workflow_input" VALUES('gone_v1.fda58049/2/1','gASVMAAAAAAAAAB9lCiMBGFyZ3OUjAdnb25lX3YxlEsCjAh0ZWFyZG93bpSHlIwGa3dhcmdzlH2UdS4=',1798599133000);
INSERT INTO "workflow_input" VALUES('pending_v1.e3a8d6b3/1/1','gASVMgAAAAAAAAB9lCiMBGFyZ3OUjApwZW5kaW5nX3YxlEsBjAdyZWxlYXNllIeUjAZrd2FyZ3OUfZR1Lg==',1798599134000);
INSERT INTO "workflow_input" VALUES('queued_v1.c8623972/1/1','gASVMQAAAAAAAAB9lCiMBGFyZ3OUjAlxdWV1ZWRfdjGUSwGMB3JlbGVhc2WUh5SMBmt3YXJnc5R9lHUu',1798599142000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('plain_v1.13d9b5bc/1/1','gAROLg==',NULL,1798599091000);
INSERT INTO "workflow_output" VALUES('tuned_v1.29a14ef3/1/1','gAROLg==',NULL,1798599104000);
INSERT INTO "workflow_output" VALUES('resting_v1.0b95a2ec/1/1','gAROLg==',NULL,1798599114000);
INSERT INTO "workflow_output" VALUES('gone_v1.fda58049/1/1','gAROLg==',NULL,1798599127000);
INSERT INTO "workflow_output" VALUES('failed_v1.a72a4d40/1/1','gAROLg==',NULL,1798599132000);
INSERT INTO "workflow_output" VALUES('resting_v1.0b95a2ec/2/1','gAROLg==',NULL,1798599133000);
INSERT INTO "workflow_output" VALUES('gone_v1.fda58049/2/1','gAROLg==',NULL,1798599134000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('plain_v1.13d9b5bc/1/1','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599076000,1798599091000,'1','',NULL,NULL,1,'releases',NULL,NULL,NULL,1798599076000,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,1798599091000,'null',NULL,NULL,0,'stoker-fleet','72b9597b-b949-4d13-8d1f-45929e6ccba6',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('tuned_v1.29a14ef3/1/1','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599076000,1798599104000,'1','',NULL,NULL,1,'releases',NULL,NULL,NULL,1798599092000,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,1798599104000,'null',NULL,NULL,0,'stoker-fleet','637ed141-b1f7-421a-9376-cbcf0b8baaf3',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('resting_v1.0b95a2ec/1/1','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599076000,1798599114000,'1','',NULL,NULL,1,'releases',NULL,NULL,NULL,1798599104000,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,1798599114000,'null',NULL,NULL,0,'stoker-fleet','89bcac4a-50d5-42e5-9550-07ebfbc441d0',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('gone_v1.fda58049/1/1','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599077000,1798599127000,'1','',NULL,NULL,1,'releases',NULL,NULL,NULL,1798599115000,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,1798599127000,'null',NULL,NULL,0,'stoker-fleet','914d80b2-9271-4b49-9b07-dbd9730e56a6',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('failed_v1.a72a4d40/1/1','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599077000,1798599132000,'1','',NULL,NULL,1,'releases',NULL,NULL,NULL,1798599127000,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,1798599132000,'null',NULL,NULL,0,'stoker-fleet','fe0443c8-c429-47fb-a304-e855eaa3692b',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('resting_v1.0b95a2ec/2/1','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599133000,1798599133000,'1','',NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,1798599133000,'null',NULL,NULL,0,'stoker-fleet','caa4f250-40f6-4d0d-9e4a-37c5efc5ca65',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('gone_v1.fda58049/2/1','SUCCESS','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599133000,1798599134000,'1','',NULL,NULL,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,1798599134000,'null',NULL,NULL,0,'stoker-fleet','4bd34189-de73-44f2-bd2a-141f010daa4d',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('pending_v1.e3a8d6b3/1/1','PENDING','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599134000,1798599134000,'1','',NULL,NULL,1,'releases',NULL,NULL,NULL,1798599134000,NULL,0,NULL,NULL,'36f317b1-1ec3-4e7f-9090-2cd22b6270ae',NULL,'py_pickle',NULL,0,0,NULL,'null',NULL,NULL,0,'stoker-fleet','692d31f1-8a1f-411b-bf9b-596ef7f3ce59',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('queued_v1.c8623972/1/1','ENQUEUED','task',NULL,NULL,NULL,NULL,NULL,NULL,'local',1798599142000,1798599142000,'1','',NULL,NULL,0,'releases',NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'py_pickle',NULL,0,0,NULL,'null',NULL,NULL,0,'stoker-fleet','c5d1f790-5707-436e-9a77-2f1bb8952645',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
COMMIT;
