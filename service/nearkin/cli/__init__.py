"""The command line: parse, call, present. Commands import what they need, so that each starts quickly."""
