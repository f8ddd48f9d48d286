"""Marks the battles that may retire a model. Nothing says who cast the earlier votes, so none of those may."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("battles", sa.Column("trusted", sa.Boolean, nullable=False, server_default=sa.false()))
    op.drop_index("votes", "battles")
    outcome = ("submission_a", "submission_b", "score_a", "length_a", "length_b")
    op.create_index("votes", "battles", ["source", "voted_at", *outcome, "trusted"])
