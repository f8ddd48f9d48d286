"""The database's tables. Each change here needs a new file in migrations/versions."""

import sqlalchemy as sa

metadata = sa.MetaData()

submissions = sa.Table(
    "submissions",
    metadata,
    sa.Column("submission_id", sa.String, primary_key=True),
    sa.Column("submission", sa.JSON, nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("artifact_prefix", sa.String, nullable=False),
    sa.Column("remote", sa.Boolean, nullable=False),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("task", sa.String),
    sa.Column("run", sa.Integer, nullable=False),
    sa.Column("deployed_at", sa.Double),
    *(sa.Column(name, sa.JSON) for name in ("model", "quality", "artifact", "stress_check", "latencies", "safety")),
)

stages = sa.Table(
    "stages",
    metadata,
    sa.Column("submission_id", sa.ForeignKey("submissions.submission_id"), primary_key=True),
    sa.Column("run", sa.Integer, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("started", sa.Double, nullable=False),
    sa.Column("seconds", sa.Double),
    sa.Column("attempts", sa.Integer, nullable=False),
)

log_lines = sa.Table(
    "log_lines",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("submission_id", sa.ForeignKey("submissions.submission_id"), nullable=False, index=True),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("stage", sa.String, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
)

# An alias stands for its latest promotion. A rollback deletes that row.
promotions = sa.Table(
    "promotions",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("alias", sa.String, nullable=False),
    sa.Column("submission_id", sa.ForeignKey("submissions.submission_id"), nullable=False),
)

# `score_a` is null until the vote. The index holds all that a rating reads.
battles = sa.Table(
    "battles",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("source", sa.String(8), nullable=False),
    sa.Column("judge", sa.String),
    *(
        sa.Column(f"submission_{side}", sa.String, sa.ForeignKey("submissions.submission_id"), nullable=False)
        for side in "ab"
    ),
    *(sa.Column(f"length_{side}", sa.Integer, nullable=False) for side in "ab"),
    sa.Column("issued_at", sa.Double, nullable=False),
    sa.Column("score_a", sa.Double),
    sa.Column("voted_at", sa.Double),
    *(sa.Column(name, sa.JSON) for name in ("conversation", "reply_a", "reply_b")),
    sa.Index("votes", "source", "voted_at", "submission_a", "submission_b", "score_a", "length_a", "length_b"),
)
