"""Which form each layer gets: estimates, rankings, costs and the ladder."""
