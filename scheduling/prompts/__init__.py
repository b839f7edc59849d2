"""Request bodies, chat templates and tokenizers. Nothing here uses the database."""
