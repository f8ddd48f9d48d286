"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_SUBMISSION = "submissions.submission_id"


def upgrade() -> None:
    op.create_table(
        "submissions",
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
    op.create_table(
        "stages",
        sa.Column("submission_id", sa.String, sa.ForeignKey(_SUBMISSION), primary_key=True),
        sa.Column("run", sa.Integer, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("started", sa.Double, nullable=False),
        sa.Column("seconds", sa.Double),
        sa.Column("attempts", sa.Integer, nullable=False),
    )
    op.create_table(
        "log_lines",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("submission_id", sa.String, sa.ForeignKey(_SUBMISSION), nullable=False, index=True),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("stage", sa.String, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_table(
        "promotions",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("alias", sa.String, nullable=False),
        sa.Column("submission_id", sa.String, sa.ForeignKey(_SUBMISSION), nullable=False),
    )
    op.create_table(
        "battles",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("source", sa.String(8), nullable=False),
        sa.Column("judge", sa.String),
        *(sa.Column(f"submission_{side}", sa.String, sa.ForeignKey(_SUBMISSION), nullable=False) for side in "ab"),
        *(sa.Column(f"length_{side}", sa.Integer, nullable=False) for side in "ab"),
        sa.Column("issued_at", sa.Double, nullable=False),
        sa.Column("score_a", sa.Double),
        sa.Column("voted_at", sa.Double),
        *(sa.Column(name, sa.JSON) for name in ("conversation", "reply_a", "reply_b")),
        sa.Index("votes", "source", "voted_at", "submission_a", "submission_b", "score_a", "length_a", "length_b"),
    )
