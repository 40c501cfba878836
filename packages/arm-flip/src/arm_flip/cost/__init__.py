"""What each candidate costs on a target, and the search for the cheapest."""
