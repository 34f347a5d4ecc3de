"""The launcher that uses Ray. No other folder imports Ray."""
