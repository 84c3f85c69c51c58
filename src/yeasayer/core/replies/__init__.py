"""Find the verdict in the text of a reply."""
