"""EAGLE3: a small model of its own drafts from the target's residual stream."""
