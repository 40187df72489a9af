"""`compare`: reads result files, matches their cases, and tests each change."""
