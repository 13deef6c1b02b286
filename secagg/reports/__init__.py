"""What people read after a run: pages, comparisons, exports and the audit's findings."""
