"""Changes what an output must not depend on, replays the forward pass, and follows the difference."""
