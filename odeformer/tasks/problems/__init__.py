"""Learning to solve problems from examples, round by round."""
