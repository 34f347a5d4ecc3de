"""From a user's JSON schema to a narrower one that llguidance can enforce to the end."""
