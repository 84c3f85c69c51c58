"""`judge`: apply a rule to new rows."""
