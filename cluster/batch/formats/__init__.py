"""The input formats. Each reader turns a file into records, and knows nothing of what the columns mean."""
