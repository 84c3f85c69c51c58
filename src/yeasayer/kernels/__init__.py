"""Private torch operators, each with a feature test and a public fallback."""
