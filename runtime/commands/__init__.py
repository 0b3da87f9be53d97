"""One module per command. Each imports its implementation lazily, so that --help is fast."""
