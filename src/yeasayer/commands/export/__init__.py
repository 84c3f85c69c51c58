"""`export`: write a report's figures and tables."""
