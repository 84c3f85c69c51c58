"""The document model of a report, and its terminal, HTML, Markdown and file renderers."""
