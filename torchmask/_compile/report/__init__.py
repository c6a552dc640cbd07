"""What became of the user's code, and the words for it. Every stage may use it."""
