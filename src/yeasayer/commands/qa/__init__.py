"""`qa`: predict errors in open answers."""
