"""From a failing case to a report: shrinking it, finding what it depends on, and keeping it."""
