"""Rankings as text, tables, figures and files."""
