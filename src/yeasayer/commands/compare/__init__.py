"""`compare`: compare audits on shared trials."""
