"""How the ranks of a group exchange activations and control words."""
