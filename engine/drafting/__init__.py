"""Drafting tokens with a model or a grammar. Look-up needs neither, and is the scheduler's own."""
