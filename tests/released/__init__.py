"""What each release promised, and the checks that hold today's code to it."""
