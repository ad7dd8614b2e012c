"""Start local or cluster workers, and dispatch tasks to them."""
