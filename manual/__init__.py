"""The manual, written from the terms."""
