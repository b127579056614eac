"""Runs of many checks: where they run, what is kept of each, and the tables that are made of them."""
