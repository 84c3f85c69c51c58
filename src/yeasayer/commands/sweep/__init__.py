"""`sweep`: compare prompts."""
