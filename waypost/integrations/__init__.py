"""Adapters for other training frameworks, as docs/integrations.md describes them. Each imports only its framework."""
