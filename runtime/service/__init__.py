"""The service that streams rigs to their sinks, and the implementations of other commands."""
