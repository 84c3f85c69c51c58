"""`audit`: find where a judge loses accuracy."""
