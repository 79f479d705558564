"""JSON schemas from callers: put into one bounded form, and checked against values with bounded work."""
